; Runs a program's tasks on the calling thread and on helpers from XLA's thread pool.
; runtime.py fills in the names that start with a dollar sign.
;
; Waking a thread takes longer than a small product, so a helper stays for a moment after each job,
; watching a mailbox. A mailbox is EMPTY (no helper), OPEN (its helper is watching, or about to
; start), BUSY, or holds a job. A caller takes back what no helper has picked up, and waits for the
; rest. So no helper touches a job after its call has returned, and the job can live on the stack.
; A mailbox's second word is the core of its last caller.

%Task = type { ptr, i64, i64, i64 }       ; function, begin, end, tasks that must finish before it
%Schedule = type { ptr, i64, i64, i64 }       ; tasks, how many, helpers wanted, arena bytes a thread
%Line = type { i64, [7 x i64] }           ; a counter with a cache line to itself
%Job = type { %Line, %Line, %Line, ptr, ptr, ptr, i64 }
                                          ; claimed, finished, returned, schedule, buffers, arenas, joined

@mailboxes = internal global [$mailboxes x %Line] zeroinitializer, align 64

declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)
$declare_pause
$placement

define internal i64 @nanoseconds() {
  %time = alloca { i64, i64 }
  call i32 @clock_gettime(i32 $monotonic_clock, ptr %time)
  %parts = load { i64, i64 }, ptr %time
  %seconds = extractvalue { i64, i64 } %parts, 0
  %fraction = extractvalue { i64, i64 } %parts, 1
  %whole = mul i64 %seconds, 1000000000
  %sum = add i64 %whole, %fraction
  ret i64 %sum
}

; Waits until a counter has risen to a value. If that takes long, the thread that it waits for has
; probably lost its core, and gets this one.
define internal void @wait_until(ptr %counter, i64 %goal) {
entry:
  br label %look
look:
  %spins = phi i64 [ 0, %entry ], [ %more, %spin ], [ 0, %yield ]
  %value = load atomic i64, ptr %counter acquire, align 8
  %reached = icmp sge i64 %value, %goal
  br i1 %reached, label %done, label %spin
spin:
  $pause
  %more = add i64 %spins, 1
  %long = icmp ugt i64 %more, 4096
  br i1 %long, label %yield, label %look
yield:
  call i32 @sched_yield()
  br label %look
done:
  ret void
}

; Runs tasks until none is left.
define internal void @work(ptr %job) {
entry:
  %finished = getelementptr %Job, ptr %job, i32 0, i32 1
  %schedule.at = getelementptr %Job, ptr %job, i32 0, i32 3
  %buffers.at = getelementptr %Job, ptr %job, i32 0, i32 4
  %arenas.at = getelementptr %Job, ptr %job, i32 0, i32 5
  %joined = getelementptr %Job, ptr %job, i32 0, i32 6
  %thread = atomicrmw add ptr %joined, i64 1 monotonic
  %schedule.address = load ptr, ptr %schedule.at
  %buffers = load ptr, ptr %buffers.at
  %arenas = load ptr, ptr %arenas.at
  %schedule = load %Schedule, ptr %schedule.address
  %tasks = extractvalue %Schedule %schedule, 0
  %count = extractvalue %Schedule %schedule, 1
  %arena.size = extractvalue %Schedule %schedule, 3
  %arena.start = mul i64 %thread, %arena.size
  %arena = getelementptr i8, ptr %arenas, i64 %arena.start
  %last = sub i64 %count, 1
  br label %claim
claim:
  %satisfied = phi i64 [ 0, %entry ], [ %needs, %call ], [ %needs, %report ]
  %number = atomicrmw add ptr %job, i64 1 monotonic
  %exists = icmp ult i64 %number, %count
  br i1 %exists, label %run, label %done
run:
  %task.at = getelementptr %Task, ptr %tasks, i64 %number
  %task = load %Task, ptr %task.at
  %function = extractvalue %Task %task, 0
  %begin = extractvalue %Task %task, 1
  %end = extractvalue %Task %task, 2
  %needs = extractvalue %Task %task, 3
  ; Sharing a counter between cores is slow, so it is left alone where it tells nobody anything.
  %ready = icmp ule i64 %needs, %satisfied
  br i1 %ready, label %call, label %wait
wait:
  call void @wait_until(ptr %finished, i64 %needs)
  br label %call
call:
  call void %function(ptr %buffers, ptr %arena, i64 %begin, i64 %end)
  %most.needed.at = getelementptr %Task, ptr %tasks, i64 %last, i32 3
  %most.needed = load i64, ptr %most.needed.at
  %awaited = icmp ult i64 %number, %most.needed
  br i1 %awaited, label %report, label %claim
report:
  atomicrmw add ptr %finished, i64 1 release
  br label %claim
done:
  ret void
}

; What XLA's pool runs: takes jobs from one mailbox until none has come for a while.
define internal void @help(ptr %mailbox) {
entry:
  br label %rest
rest:
  %core.at = getelementptr i64, ptr %mailbox, i64 1
  %core = load atomic i32, ptr %core.at monotonic, align 4
  call void @avoid(i32 %core)
  %since = call i64 @nanoseconds()
  br label %look
look:
  %state = load atomic i64, ptr %mailbox monotonic, align 8
  %has.job = icmp ugt i64 %state, $BUSY
  br i1 %has.job, label %take, label %spin
spin:
  $pause
  %now = call i64 @nanoseconds()
  %waited = sub i64 %now, %since
  %long = icmp ugt i64 %waited, $linger_nanoseconds
  br i1 %long, label %leave, label %look
leave:
  %closing = cmpxchg ptr %mailbox, i64 $OPEN, i64 $EMPTY monotonic monotonic
  %closed = extractvalue { i64, i1 } %closing, 1
  br i1 %closed, label %done, label %look
take:
  %taking = cmpxchg ptr %mailbox, i64 %state, i64 $BUSY acquire monotonic
  %taken = extractvalue { i64, i1 } %taking, 1
  br i1 %taken, label %run, label %look
run:
  %job = inttoptr i64 %state to ptr
  call void @work(ptr %job)
  store atomic i64 $OPEN, ptr %mailbox monotonic, align 8
  %returned = getelementptr %Job, ptr %job, i32 0, i32 2
  atomicrmw add ptr %returned, i64 1 release
  br label %rest
done:
  ret void
}

; Asks XLA's pool for a helper for a mailbox. Returns whether one is coming.
define internal i1 @summon(ptr %frame, ptr %mailbox) {
entry:
  %api = call ptr @member(ptr %frame, i64 $CallFrame_api)
  %context = call ptr @member(ptr %frame, i64 $CallFrame_ctx)
  %schedule = call ptr @member(ptr %api, i64 $Api_XLA_FFI_ThreadPool_Schedule)
  %request = alloca [8 x i64]
  store [8 x i64] zeroinitializer, ptr %request
  %request.size = add i64 $ThreadPool_Schedule_Args_data, 8
  store i64 %request.size, ptr %request
  %context.at = getelementptr i8, ptr %request, i64 $ThreadPool_Schedule_Args_ctx
  store ptr %context, ptr %context.at
  %task.at = getelementptr i8, ptr %request, i64 $ThreadPool_Schedule_Args_task
  store ptr @help, ptr %task.at
  %data.at = getelementptr i8, ptr %request, i64 $ThreadPool_Schedule_Args_data
  store ptr %mailbox, ptr %data.at
  %error = call ptr %schedule(ptr %request)
  %scheduled = icmp eq ptr %error, null
  br i1 %scheduled, label %done, label %failed
failed:
  %destroy = call ptr @member(ptr %api, i64 $Api_XLA_FFI_Error_Destroy)
  %disposal.size = add i64 $Error_Destroy_Args_error, 8
  store i64 %disposal.size, ptr %request
  %error.at = getelementptr i8, ptr %request, i64 $Error_Destroy_Args_error
  store ptr %error, ptr %error.at
  call void %destroy(ptr %request)
  br label %done
done:
  ret i1 %scheduled
}

; Puts a job in a mailbox, if that is free. Returns whether it is there.
define internal i1 @post(ptr %frame, ptr %mailbox, i64 %job) {
entry:
  %core = call i32 @core()
  %core.at = getelementptr i64, ptr %mailbox, i64 1
  store atomic i32 %core, ptr %core.at monotonic, align 4
  %to.open = cmpxchg ptr %mailbox, i64 $OPEN, i64 %job release monotonic
  %was.open = extractvalue { i64, i1 } %to.open, 1
  br i1 %was.open, label %posted, label %try.empty
try.empty:
  %to.empty = cmpxchg ptr %mailbox, i64 $EMPTY, i64 %job release monotonic
  %was.empty = extractvalue { i64, i1 } %to.empty, 1
  br i1 %was.empty, label %summon, label %refused
summon:
  %coming = call i1 @summon(ptr %frame, ptr %mailbox)
  br i1 %coming, label %summoned, label %undo
summoned:
  call void @make_way()
  br label %posted
undo:
  store atomic i64 $EMPTY, ptr %mailbox monotonic, align 8
  br label %refused
posted:
  ret i1 true
refused:
  ret i1 false
}

; Runs a schedule on the call's arguments and results. The last result holds the threads' arenas.
define internal void @execute(ptr %frame, ptr %schedule) {
entry:
  %args.count.at = getelementptr i8, ptr %frame, i64 $CallFrame_args_size
  %rets.count.at = getelementptr i8, ptr %frame, i64 $CallFrame_rets_size
  %args.count = load i64, ptr %args.count.at
  %rets.count = load i64, ptr %rets.count.at
  %total = add i64 %args.count, %rets.count
  %job = alloca %Job, align 64
  %buffers = alloca ptr, i64 %total
  call void @collect_buffers(ptr %frame, ptr %buffers)
  %past.end = getelementptr ptr, ptr %buffers, i64 %total
  %arenas = call ptr @member(ptr %past.end, i64 -8)
  %job.1 = insertvalue %Job zeroinitializer, ptr %schedule, 3
  %job.2 = insertvalue %Job %job.1, ptr %buffers, 4
  %job.3 = insertvalue %Job %job.2, ptr %arenas, 5
  store %Job %job.3, ptr %job
  %job.id = ptrtoint ptr %job to i64
  %wanted.at = getelementptr %Schedule, ptr %schedule, i32 0, i32 2
  %wanted = load i64, ptr %wanted.at
  br label %seek
seek:
  %tried = phi i64 [ 0, %entry ], [ %tried.next, %post ]
  %posted = phi i64 [ 0, %entry ], [ %posted.next, %post ]
  %too.few = icmp ult i64 %posted, %wanted
  %any.left = icmp ult i64 %tried, $mailboxes
  %go.on = and i1 %too.few, %any.left
  br i1 %go.on, label %post, label %work
post:
  %mailbox = getelementptr %Line, ptr @mailboxes, i64 %tried
  %accepted = call i1 @post(ptr %frame, ptr %mailbox, i64 %job.id)
  %gain = zext i1 %accepted to i64
  %posted.next = add i64 %posted, %gain
  %tried.next = add i64 %tried, 1
  br label %seek
work:
  call void @work(ptr %job)
  br label %review
review:
  %reviewed = phi i64 [ 0, %work ], [ %reviewed.next, %retract ]
  %out = phi i64 [ %posted, %work ], [ %out.next, %retract ]
  %more = icmp ult i64 %reviewed, %tried
  br i1 %more, label %retract, label %wait
retract:
  %used = getelementptr %Line, ptr @mailboxes, i64 %reviewed
  %retracting = cmpxchg ptr %used, i64 %job.id, i64 $OPEN monotonic monotonic
  %retracted = extractvalue { i64, i1 } %retracting, 1
  %loss = zext i1 %retracted to i64
  %out.next = sub i64 %out, %loss
  %reviewed.next = add i64 %reviewed, 1
  br label %review
wait:
  %returned = getelementptr %Job, ptr %job, i32 0, i32 2
  call void @wait_until(ptr %returned, i64 %out)
  ret void
}

; The FFI handler of every program.
define ptr @qjax_handle(ptr %frame, ptr %schedule) {
entry:
  %asked = call i1 @describe_if_asked(ptr %frame, i32 0)
  br i1 %asked, label %done, label %run
run:
  call void @execute(ptr %frame, ptr %schedule)
  br label %done
done:
  ret ptr null
}
