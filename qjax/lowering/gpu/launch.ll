; The FFI handler that launches every kernel, through CUDA's driver or HIP.
; driver.py fills in the names that start with a dollar sign.

%Text = type { ptr, i64 }  ; XLA's, with no zero at its end.
%Scalar = type { i32, ptr }
; The call's attributes, which XLA sorts by name: code, key, name, programs and threads.
%Attributes = type { ptr, ptr, ptr, ptr, ptr }
; A kernel that is loaded: the next in its bucket, its key, its device and its function.
%Loaded = type { ptr, i64, i32, ptr }

@loaded = internal global [$buckets x ptr] zeroinitializer
@format = private constant [27 x i8] c"qjax could not %s %.*s: %s\00"
@to.load = private constant [5 x i8] c"load\00"
@to.launch = private constant [7 x i8] c"launch\00"
@unknown = private constant [14 x i8] c"unknown error\00"

define internal %Attributes @attributes(ptr %frame) alwaysinline {
  %list = call ptr @member(ptr %frame, i64 $CallFrame_attrs_attrs)
  %attributes = load %Attributes, ptr %list
  ret %Attributes %attributes
}

define internal ptr @value_of(ptr %scalar) alwaysinline {
  %value.at = getelementptr %Scalar, ptr %scalar, i32 0, i32 1
  %value = load ptr, ptr %value.at
  ret ptr %value
}

; A copy that ends with a zero.
define internal ptr @copy_of(ptr %text.at) {
  %text = load %Text, ptr %text.at
  %bytes = extractvalue %Text %text, 0
  %size = extractvalue %Text %text, 1
  %with.zero = add i64 %size, 1
  %copy = call ptr $calloc(i64 %with.zero, i64 1)
  call ptr $memcpy(ptr %copy, ptr %bytes, i64 %size)
  ret ptr %copy
}

define internal ptr @error(ptr %frame, ptr %action, i32 %status) {
  %message = alloca [512 x i8]
  %request = alloca [8 x i64]
  %told.at = alloca ptr
  store ptr null, ptr %told.at
  call i32 $get_error_name(i32 %status, ptr %told.at)
  %told = load ptr, ptr %told.at
  %is.unknown = icmp eq ptr %told, null
  %reason = select i1 %is.unknown, ptr @unknown, ptr %told
  %attributes = call %Attributes @attributes(ptr %frame)
  %name.at = extractvalue %Attributes %attributes, 2
  %name = load %Text, ptr %name.at
  %name.bytes = extractvalue %Text %name, 0
  %name.size = extractvalue %Text %name, 1
  %name.width = trunc i64 %name.size to i32
  call i32 (ptr, i64, ptr, ...) $snprintf(ptr %message, i64 512, ptr @format,
      ptr %action, i32 %name.width, ptr %name.bytes, ptr %reason)

  store [8 x i64] zeroinitializer, ptr %request
  %request.size = add i64 $Error_Create_Args_errc, 4
  store i64 %request.size, ptr %request
  %message.at = getelementptr i8, ptr %request, i64 $Error_Create_Args_message
  store ptr %message, ptr %message.at
  %lacks.memory = icmp eq i32 %status, $OUT_OF_MEMORY
  %code = select i1 %lacks.memory, i32 $RESOURCE_EXHAUSTED, i32 $INTERNAL_ERROR
  %code.at = getelementptr i8, ptr %request, i64 $Error_Create_Args_errc
  store i32 %code, ptr %code.at
  %api = call ptr @member(ptr %frame, i64 $CallFrame_api)
  %create = call ptr @member(ptr %api, i64 $Api_XLA_FFI_Error_Create)
  %error = call ptr %create(ptr %request)
  ret ptr %error
}

; Loads the kernel on the current device, stores its function, and returns the driver's status.
define internal i32 @load(%Attributes %attributes, ptr %function.at) {
entry:
  %module.at = alloca ptr
  %code.at = extractvalue %Attributes %attributes, 0
  %code = call ptr @copy_of(ptr %code.at)  ; The module may refer to it, and outlives the call.
  %loaded = call i32 $load_module(ptr %module.at, ptr %code)
  %is.loaded = icmp eq i32 %loaded, 0
  br i1 %is.loaded, label %find, label %failed
failed:
  call void $free(ptr %code)
  ret i32 %loaded
find:
  %module = load ptr, ptr %module.at
  %name.at = extractvalue %Attributes %attributes, 2
  %name = call ptr @copy_of(ptr %name.at)
  %found = call i32 $get_function(ptr %function.at, ptr %module, ptr %name)
  call void $free(ptr %name)
  ret i32 %found
}

; The same, but only the first time for a kernel and a device. There is no lock, since a load may
; wait for a collective that needs another thread's launch. If two threads load one kernel at once,
; a module is wasted.
define internal i32 @load_once(%Attributes %attributes, ptr %function.at) {
entry:
  %device.at = alloca i32
  %asked = call i32 $get_device(ptr %device.at)
  %told = icmp eq i32 %asked, 0
  br i1 %told, label %hash, label %done
hash:
  %device = load i32, ptr %device.at
  %key.scalar = extractvalue %Attributes %attributes, 1
  %key.at = call ptr @value_of(ptr %key.scalar)
  %key = load i64, ptr %key.at
  %number = urem i64 %key, $buckets
  %bucket = getelementptr ptr, ptr @loaded, i64 %number
  %first = load atomic ptr, ptr %bucket acquire, align 8
  br label %search
search:
  %other.at = phi ptr [ %first, %hash ], [ %next, %compare ]
  %is.last = icmp eq ptr %other.at, null
  br i1 %is.last, label %load, label %compare
compare:
  %other = load %Loaded, ptr %other.at
  %next = extractvalue %Loaded %other, 0
  %other.key = extractvalue %Loaded %other, 1
  %other.device = extractvalue %Loaded %other, 2
  %same.key = icmp eq i64 %other.key, %key
  %same.device = icmp eq i32 %other.device, %device
  %same = and i1 %same.key, %same.device
  br i1 %same, label %known, label %search
known:
  %other.function = extractvalue %Loaded %other, 3
  store ptr %other.function, ptr %function.at
  br label %done
load:
  %loaded = call i32 @load(%Attributes %attributes, ptr %function.at)
  %is.loaded = icmp eq i32 %loaded, 0
  br i1 %is.loaded, label %keep, label %done
keep:
  %function = load ptr, ptr %function.at
  %with.key = insertvalue %Loaded zeroinitializer, i64 %key, 1
  %with.device = insertvalue %Loaded %with.key, i32 %device, 2
  %new = insertvalue %Loaded %with.device, ptr %function, 3
  %new.at = call ptr $calloc(i64 4, i64 8)
  store %Loaded %new, ptr %new.at
  br label %insert
insert:
  %head = load atomic ptr, ptr %bucket acquire, align 8
  store ptr %head, ptr %new.at
  %exchange = cmpxchg ptr %bucket, ptr %head, ptr %new.at release monotonic
  %inserted = extractvalue { ptr, i1 } %exchange, 1
  br i1 %inserted, label %done, label %insert
done:
  %status = phi i32 [ %asked, %entry ], [ 0, %known ], [ %loaded, %load ], [ 0, %insert ]
  ret i32 %status
}

define internal ptr @launch(ptr %frame, %Attributes %attributes, ptr %function) {
entry:
  %request = alloca [8 x i64]
  %operands.at = getelementptr i8, ptr %frame, i64 $CallFrame_args_size
  %results.at = getelementptr i8, ptr %frame, i64 $CallFrame_rets_size
  %operands = load i64, ptr %operands.at
  %results = load i64, ptr %results.at
  %count = add i64 %operands, %results
  %buffers = alloca ptr, i64 %count
  %parameters = alloca ptr, i64 %count
  call void @collect_buffers(ptr %frame, ptr %buffers)

  store [8 x i64] zeroinitializer, ptr %request
  %request.size = add i64 $Stream_Get_Args_stream, 8
  store i64 %request.size, ptr %request
  %context = call ptr @member(ptr %frame, i64 $CallFrame_ctx)
  %context.at = getelementptr i8, ptr %request, i64 $Stream_Get_Args_ctx
  store ptr %context, ptr %context.at
  %api = call ptr @member(ptr %frame, i64 $CallFrame_api)
  %get = call ptr @member(ptr %api, i64 $Api_XLA_FFI_Stream_Get)
  %no.stream = call ptr %get(ptr %request)
  %has.stream = icmp eq ptr %no.stream, null
  br i1 %has.stream, label %point, label %done
point:  ; The driver takes the address of each parameter.
  %number = phi i64 [ 0, %entry ], [ %next, %point ]
  %buffer.at = getelementptr ptr, ptr %buffers, i64 %number
  %parameter.at = getelementptr ptr, ptr %parameters, i64 %number
  store ptr %buffer.at, ptr %parameter.at
  %next = add i64 %number, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %point, label %start
start:
  %programs.scalar = extractvalue %Attributes %attributes, 3
  %threads.scalar = extractvalue %Attributes %attributes, 4
  %programs.at = call ptr @value_of(ptr %programs.scalar)
  %threads.at = call ptr @value_of(ptr %threads.scalar)
  %programs = load i32, ptr %programs.at
  %threads = load i32, ptr %threads.at
  %stream = call ptr @member(ptr %request, i64 $Stream_Get_Args_stream)
  %status = call i32 $launch_kernel(ptr %function, i32 %programs, i32 1, i32 1,
      i32 %threads, i32 1, i32 1, i32 0, ptr %stream, ptr %parameters, ptr null)
  %started = icmp eq i32 %status, 0
  br i1 %started, label %done, label %failed
failed:
  %error = call ptr @error(ptr %frame, ptr @to.launch, i32 %status)
  ret ptr %error
done:
  ret ptr %no.stream
}

; XLA calls it to initialize, before it records a graph, in which no module could be loaded.
define ptr @$target(ptr %frame) {
entry:
  %function.at = alloca ptr
  %asked = call i1 @describe_if_asked(ptr %frame, i32 $FITS_IN_GRAPHS)
  br i1 %asked, label %done, label %load
load:
  %attributes = call %Attributes @attributes(ptr %frame)
  %status = call i32 @load_once(%Attributes %attributes, ptr %function.at)
  %is.loaded = icmp eq i32 %status, 0
  br i1 %is.loaded, label %ready, label %failed
failed:
  %not.loaded = call ptr @error(ptr %frame, ptr @to.load, i32 %status)
  ret ptr %not.loaded
ready:
  %stage.at = getelementptr i8, ptr %frame, i64 $CallFrame_stage
  %stage = load i32, ptr %stage.at
  %executes = icmp eq i32 %stage, $EXECUTE_STAGE
  br i1 %executes, label %launch, label %done
launch:
  %function = load ptr, ptr %function.at
  %error = call ptr @launch(ptr %frame, %Attributes %attributes, ptr %function)
  ret ptr %error
done:
  ret ptr null
}
