; The FFI handler of one kernel, which launches it through HIP.
; rocm.py fills in the names that start with a dollar sign.

@functions = internal global [$most_devices x ptr] zeroinitializer  ; The kernel, on each device.
@name = private constant [$name_bytes x i8] c"$name\00"
@format = private constant [34 x i8] c"qjax could not %s %s: HIP says %s\00"
@to.load = private constant [5 x i8] c"load\00"
@to.launch = private constant [7 x i8] c"launch\00"

define internal ptr @error(ptr %frame, ptr %action, i32 %status) {
  %text = alloca [512 x i8]
  %request = alloca [8 x i64]
  %reason = call ptr $hipGetErrorString(i32 %status)
  call i32 (ptr, i64, ptr, ...) $snprintf(
      ptr %text, i64 512, ptr @format, ptr %action, ptr @name, ptr %reason)
  store [8 x i64] zeroinitializer, ptr %request
  %request.size = add i64 $Error_Create_Args_errc, 4
  store i64 %request.size, ptr %request
  %message.at = getelementptr i8, ptr %request, i64 $Error_Create_Args_message
  store ptr %text, ptr %message.at
  %code.at = getelementptr i8, ptr %request, i64 $Error_Create_Args_errc
  store i32 $INTERNAL_ERROR, ptr %code.at
  %api = call ptr @member(ptr %frame, i64 $CallFrame_api)
  %create = call ptr @member(ptr %api, i64 $Api_XLA_FFI_Error_Create)
  %error = call ptr %create(ptr %request)
  ret ptr %error
}

; Stores the kernel's function on the current device, and returns HIP's status. Two threads may both
; load it, which wastes a module and does no harm.
define internal i32 @find(ptr %function.at) {
entry:
  %device.at = alloca i32
  %module.at = alloca ptr
  %asked = call i32 $hipGetDevice(ptr %device.at)
  %told = icmp eq i32 %asked, 0
  br i1 %told, label %bound, label %done
bound:
  %device = load i32, ptr %device.at
  %within = icmp ult i32 %device, $most_devices
  br i1 %within, label %look, label %done
look:
  %slot = getelementptr ptr, ptr @functions, i32 %device
  %known = load atomic ptr, ptr %slot acquire, align 8
  store ptr %known, ptr %function.at
  %first = icmp eq ptr %known, null
  br i1 %first, label %load, label %done
load:
  %loaded = call i32 $hipModuleLoadData(ptr %module.at, ptr $image)
  %present = icmp eq i32 %loaded, 0
  br i1 %present, label %name, label %done
name:
  %module = load ptr, ptr %module.at
  %named = call i32 $hipModuleGetFunction(ptr %function.at, ptr %module, ptr @name)
  %found = icmp eq i32 %named, 0
  br i1 %found, label %keep, label %done
keep:
  %function = load ptr, ptr %function.at
  store atomic ptr %function, ptr %slot release, align 8
  br label %done
done:
  %status = phi i32 [ %asked, %entry ], [ $INVALID_DEVICE, %bound ], [ 0, %look ],
                    [ %loaded, %load ], [ %named, %name ], [ 0, %keep ]
  ret i32 %status
}

define internal ptr @launch(ptr %frame, ptr %function) {
entry:
  %request = alloca [8 x i64]
  %buffers = alloca [$buffers x ptr]
  %parameters = alloca [$buffers x ptr]
  store [8 x i64] zeroinitializer, ptr %request
  %request.size = add i64 $Stream_Get_Args_stream, 8
  store i64 %request.size, ptr %request
  %context = call ptr @member(ptr %frame, i64 $CallFrame_ctx)
  %context.at = getelementptr i8, ptr %request, i64 $Stream_Get_Args_ctx
  store ptr %context, ptr %context.at
  %api = call ptr @member(ptr %frame, i64 $CallFrame_api)
  %get = call ptr @member(ptr %api, i64 $Api_XLA_FFI_Stream_Get)
  %no.stream = call ptr %get(ptr %request)
  call void @collect_buffers(ptr %frame, ptr %buffers)
  %has.stream = icmp eq ptr %no.stream, null
  br i1 %has.stream, label %point, label %done
point:  ; HIP takes the address of each parameter.
  %number = phi i64 [ 0, %entry ], [ %next, %point ]
  %buffer.at = getelementptr ptr, ptr %buffers, i64 %number
  %parameter.at = getelementptr ptr, ptr %parameters, i64 %number
  store ptr %buffer.at, ptr %parameter.at
  %next = add i64 %number, 1
  %more = icmp ult i64 %next, $buffers
  br i1 %more, label %point, label %start
start:
  %stream = call ptr @member(ptr %request, i64 $Stream_Get_Args_stream)
  %status = call i32 $hipModuleLaunchKernel(ptr %function, i32 $programs, i32 1, i32 1,
      i32 $threads, i32 1, i32 1, i32 0, ptr %stream, ptr %parameters, ptr null)
  %started = icmp eq i32 %status, 0
  br i1 %started, label %done, label %failed
failed:
  %error = call ptr @error(ptr %frame, ptr @to.launch, i32 %status)
  ret ptr %error
done:
  ret ptr %no.stream
}

; XLA calls it to initialize, before it records a graph, in which no module could be loaded.
define ptr @$name(ptr %frame) {
entry:
  %function.at = alloca ptr
  %asked = call i1 @describe_if_asked(ptr %frame, i32 $FITS_IN_GRAPHS)
  br i1 %asked, label %done, label %find
find:
  %status = call i32 @find(ptr %function.at)
  %found = icmp eq i32 %status, 0
  br i1 %found, label %ready, label %failed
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
  %error = call ptr @launch(ptr %frame, ptr %function)
  ret ptr %error
done:
  ret ptr null
}
