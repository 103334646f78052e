; What every FFI handler needs. xla_ffi.py fills in the names that start with a dollar sign.

define internal ptr @member(ptr %struct, i64 %offset) alwaysinline {
  %address = getelementptr i8, ptr %struct, i64 %offset
  %value = load ptr, ptr %address
  ret ptr %value
}

; Copies the data pointers of XLA's list of buffers.
define internal void @collect(ptr %list, i64 %count, ptr %buffers) {
entry:
  br label %test
test:
  %number = phi i64 [ 0, %entry ], [ %next, %copy ]
  %more = icmp ult i64 %number, %count
  br i1 %more, label %copy, label %done
copy:
  %from = getelementptr ptr, ptr %list, i64 %number
  %buffer = load ptr, ptr %from
  %data = call ptr @member(ptr %buffer, i64 $Buffer_data)
  %to = getelementptr ptr, ptr %buffers, i64 %number
  store ptr %data, ptr %to
  %next = add i64 %number, 1
  br label %test
done:
  ret void
}

; The same for a call's arguments, and then its results.
define internal void @collect_buffers(ptr %frame, ptr %buffers) {
  %args.count.at = getelementptr i8, ptr %frame, i64 $CallFrame_args_size
  %rets.count.at = getelementptr i8, ptr %frame, i64 $CallFrame_rets_size
  %args.count = load i64, ptr %args.count.at
  %rets.count = load i64, ptr %rets.count.at
  %args = call ptr @member(ptr %frame, i64 $CallFrame_args_args)
  %rets = call ptr @member(ptr %frame, i64 $CallFrame_rets_rets)
  %results = getelementptr ptr, ptr %buffers, i64 %args.count
  call void @collect(ptr %args, i64 %args.count, ptr %buffers)
  call void @collect(ptr %rets, i64 %rets.count, ptr %results)
  ret void
}

; XLA first calls a handler to ask for its traits, and which version of the API it speaks.
; Returns whether this is that call.
define internal i1 @describe_if_asked(ptr %frame, i32 %traits) {
entry:
  %extension = call ptr @member(ptr %frame, i64 $CallFrame_extension_start)
  %plain = icmp eq ptr %extension, null
  br i1 %plain, label %other, label %extended
extended:
  %type.at = getelementptr i8, ptr %extension, i64 $Metadata_Extension_extension_base_type
  %type = load i32, ptr %type.at
  %asks = icmp eq i32 %type, $METADATA_EXTENSION
  br i1 %asks, label %describe, label %other
describe:
  %metadata = call ptr @member(ptr %extension, i64 $Metadata_Extension_metadata)
  %size.at = getelementptr i8, ptr %metadata, i64 $Metadata_api_version_struct_size
  %major.at = getelementptr i8, ptr %metadata, i64 $Metadata_api_version_major_version
  %minor.at = getelementptr i8, ptr %metadata, i64 $Metadata_api_version_minor_version
  %traits.at = getelementptr i8, ptr %metadata, i64 $Metadata_traits
  %size = add i64 $Api_Version_minor_version, 4
  store i64 %size, ptr %size.at
  store i32 $major, ptr %major.at
  store i32 $minor, ptr %minor.at
  store i32 %traits, ptr %traits.at
  ret i1 true
other:
  ret i1 false
}
