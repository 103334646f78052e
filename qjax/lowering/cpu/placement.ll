; Keeps a helper off its caller's core, on Linux.
;
; A call's first product often starts while Python still has the other core. Linux then wakes the
; helper on the caller's, and may leave both there for milliseconds beside an idle one.

@next_way = internal global i64 0         ; the time from which a caller may make way again

declare i32 @sched_getcpu()
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @sched_setaffinity(i32, i64, ptr)

define internal i32 @core() {
  %core = call i32 @sched_getcpu()
  ret i32 %core
}

; Lets a helper that was woken on this core run, so that it can leave. On a busy machine the core
; goes to others instead, so this may take no more than a 32nd of the time.
define internal void @make_way() {
entry:
  %before = call i64 @nanoseconds()
  %allowed = load atomic i64, ptr @next_way monotonic, align 8
  %may = icmp uge i64 %before, %allowed
  br i1 %may, label %yield, label %done
yield:
  call i32 @sched_yield()
  %after = call i64 @nanoseconds()
  %lost = sub i64 %after, %before
  %pause = mul i64 %lost, 32
  %next = add i64 %before, %pause
  store atomic i64 %next, ptr @next_way monotonic, align 8
  br label %done
done:
  ret void
}

; Moves this thread off a core, if it is there and may be elsewhere. Then restores its affinity.
define internal void @avoid(i32 %core) {
entry:
  %own = alloca i1024
  %others = alloca i1024
  %here = call i32 @core()
  %same = icmp eq i32 %here, %core
  %listed = icmp ult i32 %core, 1024
  %crowded = and i1 %same, %listed
  br i1 %crowded, label %ask, label %done
ask:
  %error = call i32 @sched_getaffinity(i32 0, i64 128, ptr %own)
  %known = icmp eq i32 %error, 0
  br i1 %known, label %move, label %done
move:
  %cores = load i1024, ptr %own
  %place = zext i32 %core to i1024
  %bit = shl i1024 1, %place
  %rest = xor i1024 %bit, -1
  %elsewhere = and i1024 %cores, %rest
  store i1024 %elsewhere, ptr %others
  call i32 @sched_setaffinity(i32 0, i64 128, ptr %others)
  call i32 @sched_setaffinity(i32 0, i64 128, ptr %own)
  br label %done
done:
  ret void
}
