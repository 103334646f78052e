; The loops of _mover.py. A vector is one word of each of a tile's 16 rows. No count is zero.

; Of the result: its start, the words in a row and their bytes. Of the route: its table's start and
; end, the moves for a word, the advance and the flips. Last, the vectors from one tile to the next.
%Job = type { ptr, i64, i64, ptr, ptr, i64, i64, i64, i64 }

declare <16 x i32> @llvm.fshl.v16i32(<16 x i32>, <16 x i32>, <16 x i32>)

; Either a row's words or a word's rows are neighbours, 4 bytes apart.
define void @move(ptr %rows, i64 %row_stride, i64 %word_stride, i64 %tiles, i64 %words,
                  ptr %vectors, ptr %jobs, i64 %count) {
entry:
  %tile_stride = mul i64 %row_stride, 16
  %by_rows = icmp eq i64 %word_stride, 4
  %jobs_end = getelementptr %Job, ptr %jobs, i64 %count
  br label %tile
tile:
  %t = phi i64 [0, %entry], [%next_t, %tile_end]
  %offset = mul i64 %t, %tile_stride
  %first = getelementptr i8, ptr %rows, i64 %offset
  br i1 %by_rows, label %transpose, label %collect
transpose:
  call void @transpose(ptr %first, i64 %row_stride, ptr %vectors, i64 %words)
  br label %job
collect:
  call void @collect(ptr %first, i64 %word_stride, ptr %vectors, i64 %words)
  br label %job
job:
  %at = phi ptr [%jobs, %transpose], [%jobs, %collect], [%next_at, %job]
  call void @follow(ptr %at, ptr %vectors, i64 %t)
  %next_at = getelementptr %Job, ptr %at, i64 1
  %more_jobs = icmp ne ptr %next_at, %jobs_end
  br i1 %more_jobs, label %job, label %tile_end
tile_end:
  %next_t = add i64 %t, 1
  %more_tiles = icmp ult i64 %next_t, %tiles
  br i1 %more_tiles, label %tile, label %exit
exit:
  ret void
}

define private void @collect(ptr %first, i64 %stride, ptr %vectors, i64 %words) alwaysinline {
entry:
  br label %word
word:
  %w = phi i64 [0, %entry], [%next_w, %word]
  %offset = mul i64 %w, %stride
  %from = getelementptr i8, ptr %first, i64 %offset
  %to = getelementptr <16 x i32>, ptr %vectors, i64 %w
  %vector = load <16 x i32>, ptr %from, align 1
  store <16 x i32> %vector, ptr %to
  %next_w = add i64 %w, 1
  %more = icmp ult i64 %next_w, %words
  br i1 %more, label %word, label %exit
exit:
  ret void
}

; The words are a multiple of four.
define private void @transpose(ptr %first, i64 %stride, ptr %vectors, i64 %words) alwaysinline {
entry:
  %step = mul i64 %stride, 4
  br label %quad
quad:
  %w = phi i64 [0, %entry], [%next_w, %quad]
  %out0 = getelementptr <16 x i32>, ptr %vectors, i64 %w
  %row0 = getelementptr i32, ptr %first, i64 %w
  %row1 = getelementptr i8, ptr %row0, i64 %stride
  %row2 = getelementptr i8, ptr %row1, i64 %stride
  %row3 = getelementptr i8, ptr %row2, i64 %stride
  %a = call <16 x i32> @quarters(ptr %row0, i64 %step)
  %b = call <16 x i32> @quarters(ptr %row1, i64 %step)
  %c = call <16 x i32> @quarters(ptr %row2, i64 %step)
  %d = call <16 x i32> @quarters(ptr %row3, i64 %step)
  %ac0 = shufflevector <16 x i32> %a, <16 x i32> %c, <16 x i32> <$zip_low>
  %ac1 = shufflevector <16 x i32> %a, <16 x i32> %c, <16 x i32> <$zip_high>
  %bd0 = shufflevector <16 x i32> %b, <16 x i32> %d, <16 x i32> <$zip_low>
  %bd1 = shufflevector <16 x i32> %b, <16 x i32> %d, <16 x i32> <$zip_high>
  %word0 = shufflevector <16 x i32> %ac0, <16 x i32> %bd0, <16 x i32> <$zip_low>
  %word1 = shufflevector <16 x i32> %ac0, <16 x i32> %bd0, <16 x i32> <$zip_high>
  %word2 = shufflevector <16 x i32> %ac1, <16 x i32> %bd1, <16 x i32> <$zip_low>
  %word3 = shufflevector <16 x i32> %ac1, <16 x i32> %bd1, <16 x i32> <$zip_high>
  %out1 = getelementptr <16 x i32>, ptr %out0, i64 1
  %out2 = getelementptr <16 x i32>, ptr %out0, i64 2
  %out3 = getelementptr <16 x i32>, ptr %out0, i64 3
  store <16 x i32> %word0, ptr %out0
  store <16 x i32> %word1, ptr %out1
  store <16 x i32> %word2, ptr %out2
  store <16 x i32> %word3, ptr %out3
  %next_w = add i64 %w, 4
  %more = icmp ult i64 %next_w, %words
  br i1 %more, label %quad, label %exit
exit:
  ret void
}

; Four words from each of four rows, which are `step` bytes apart.
define private <16 x i32> @quarters(ptr %first, i64 %step) alwaysinline {
  %second = getelementptr i8, ptr %first, i64 %step
  %third = getelementptr i8, ptr %second, i64 %step
  %fourth = getelementptr i8, ptr %third, i64 %step
  %a = load <4 x i32>, ptr %first, align 1
  %b = load <4 x i32>, ptr %second, align 1
  %c = load <4 x i32>, ptr %third, align 1
  %d = load <4 x i32>, ptr %fourth, align 1
  %ab = shufflevector <4 x i32> %a, <4 x i32> %b, <8 x i32> <$first_8>
  %cd = shufflevector <4 x i32> %c, <4 x i32> %d, <8 x i32> <$first_8>
  %all = shufflevector <8 x i32> %ab, <8 x i32> %cd, <16 x i32> <$first_16>
  ret <16 x i32> %all
}

; One tile of a job.
define private void @follow(ptr %job_at, ptr %vectors, i64 %tile) alwaysinline {
entry:
  %job = load %Job, ptr %job_at
  %out = extractvalue %Job %job, 0
  %targets = extractvalue %Job %job, 1
  %bytes = extractvalue %Job %job, 2
  %table = extractvalue %Job %job, 3
  %table_end = extractvalue %Job %job, 4
  %moves = extractvalue %Job %job, 5
  %advance = extractvalue %Job %job, 6
  %flips = extractvalue %Job %job, 7
  %pitch = extractvalue %Job %job, 8
  %flip = trunc i64 %flips to i32
  %start = call <16 x i32> @splat(i32 %flip)
  %begin = mul i64 %tile, %pitch
  %end = add i64 %begin, %targets
  br label %target
target:
  %from = phi ptr [%vectors, %entry], [%next_from, %stored]
  %to = phi i64 [%begin, %entry], [%next_to, %stored]
  %first = phi ptr [%table, %entry], [%next_first, %stored]
  %last = getelementptr [3 x i32], ptr %first, i64 %moves
  br label %move
move:
  %at = phi ptr [%first, %target], [%next_at, %move]
  %sum = phi <16 x i32> [%start, %target], [%next_sum, %move]
  %rotation_at = getelementptr i32, ptr %at, i64 1
  %mask_at = getelementptr i32, ptr %at, i64 2
  %next_at = getelementptr i32, ptr %at, i64 3
  %source = load i32, ptr %at
  %rotation = load i32, ptr %rotation_at
  %mask = load i32, ptr %mask_at
  %rotations = call <16 x i32> @splat(i32 %rotation)
  %masks = call <16 x i32> @splat(i32 %mask)
  %word_at = getelementptr <16 x i32>, ptr %from, i32 %source
  %word = load <16 x i32>, ptr %word_at
  %turned = call <16 x i32> @llvm.fshl.v16i32(<16 x i32> %word, <16 x i32> %word, <16 x i32> %rotations)
  %bits = and <16 x i32> %turned, %masks
  %next_sum = xor <16 x i32> %sum, %bits
  %more_moves = icmp ne ptr %next_at, %last
  br i1 %more_moves, label %move, label %store
store:
  switch i64 %bytes, label %words [i64 2, label %halves  i64 1, label %octets]
words:
  %words_at = getelementptr <16 x i32>, ptr %out, i64 %to
  store <16 x i32> %next_sum, ptr %words_at, align 1
  br label %stored
halves:
  %halves_at = getelementptr <16 x i16>, ptr %out, i64 %to
  %as_halves = trunc <16 x i32> %next_sum to <16 x i16>
  store <16 x i16> %as_halves, ptr %halves_at, align 1
  br label %stored
octets:
  %octets_at = getelementptr <16 x i8>, ptr %out, i64 %to
  %as_octets = trunc <16 x i32> %next_sum to <16 x i8>
  store <16 x i8> %as_octets, ptr %octets_at, align 1
  br label %stored
stored:
  %again = icmp eq ptr %last, %table_end
  %further = getelementptr <16 x i32>, ptr %from, i64 %advance
  %next_from = select i1 %again, ptr %further, ptr %from
  %next_first = select i1 %again, ptr %table, ptr %last
  %next_to = add i64 %to, 1
  %more_targets = icmp ult i64 %next_to, %end
  br i1 %more_targets, label %target, label %exit
exit:
  ret void
}

define private <16 x i32> @splat(i32 %value) alwaysinline {
  %one = insertelement <16 x i32> poison, i32 %value, i64 0
  %all = shufflevector <16 x i32> %one, <16 x i32> poison, <16 x i32> zeroinitializer
  ret <16 x i32> %all
}
