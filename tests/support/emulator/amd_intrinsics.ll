; Stand-ins for llvm.amdgcn.*. The instructions named amd.* are in instructions/amd.py.

define internal i32 @emulated.workgroup.id.x() alwaysinline {
  %id = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  ret i32 %id
}

define internal i32 @emulated.workitem.id.x() alwaysinline {
  %id = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  ret i32 %id
}

define internal void @emulated.s.barrier() alwaysinline convergent {
  call void @llvm.nvvm.barrier0()
  ret void
}

define internal i32 @emulated.perm(i32 %high, i32 %low, i32 %selectors) alwaysinline {
  %bytes = call i32 asm "amd.v_perm_b32 $0, $1, $2, $3;", "=r,r,r,r"(
      i32 %high, i32 %low, i32 %selectors) nounwind memory(none)
  ret i32 %bytes
}

define internal i32 @emulated.sdot4(i32 %a, i32 %b, i32 %total, i1 %clamp) alwaysinline {
  %sum = call i32 @emulated.sudot4(i1 true, i32 %a, i1 true, i32 %b, i32 %total, i1 %clamp)
  ret i32 %sum
}

define internal i32 @emulated.sudot4(
    i1 %a_is_signed, i32 %a, i1 %b_is_signed, i32 %b, i32 %total, i1 %clamp) alwaysinline {
  %a_flag = zext i1 %a_is_signed to i32
  %b_flag = zext i1 %b_is_signed to i32
  %clamp_flag = zext i1 %clamp to i32
  %sum = call i32 asm "amd.v_dot4_i32_iu8 $0, $1, $2, $3, $4, $5, $6;", "=r,n,r,n,r,r,n"(
      i32 %a_flag, i32 %a, i32 %b_flag, i32 %b, i32 %total, i32 %clamp_flag) nounwind memory(none)
  ret i32 %sum
}

define internal <2 x float> @emulated.cvt.pk.f32.fp8(i32 %word, i1 %is_upper) alwaysinline {
  %halves = bitcast i32 %word to <2 x i16>
  %place = zext i1 %is_upper to i32
  %bytes = extractelement <2 x i16> %halves, i32 %place
  %pair = call i32 asm "cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h"(i16 %bytes) nounwind memory(none)
  %narrow = bitcast i32 %pair to <2 x half>
  %wide = fpext <2 x half> %narrow to <2 x float>
  ret <2 x float> %wide
}
