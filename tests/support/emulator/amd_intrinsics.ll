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

define internal <4 x float> @emulated.mfma.f32.16x16x16bf16.1k(
    <4 x i16> %a, <4 x i16> %b, <4 x float> %c, i32 %cbsz, i32 %abid, i32 %blgp
) alwaysinline convergent {
  %a_words = bitcast <4 x i16> %a to <2 x i32>
  %a0 = extractelement <2 x i32> %a_words, i32 0
  %a1 = extractelement <2 x i32> %a_words, i32 1
  %b_words = bitcast <4 x i16> %b to <2 x i32>
  %b0 = extractelement <2 x i32> %b_words, i32 0
  %b1 = extractelement <2 x i32> %b_words, i32 1
  %c0 = extractelement <4 x float> %c, i32 0
  %c1 = extractelement <4 x float> %c, i32 1
  %c2 = extractelement <4 x float> %c, i32 2
  %c3 = extractelement <4 x float> %c, i32 3
  %d = call {float, float, float, float} asm sideeffect
      "amd.v_mfma_f32_16x16x16_bf16 $0,$1,$2,$3, $4,$5, $6,$7, $8,$9,$10,$11, $12,$13,$14;",
      "=f,=f,=f,=f,r,r,r,r,f,f,f,f,n,n,n"(
      i32 %a0, i32 %a1, i32 %b0, i32 %b1, float %c0, float %c1, float %c2, float %c3,
      i32 %cbsz, i32 %abid, i32 %blgp) convergent nounwind memory(none)
  %d0 = extractvalue {float, float, float, float} %d, 0
  %d1 = extractvalue {float, float, float, float} %d, 1
  %d2 = extractvalue {float, float, float, float} %d, 2
  %d3 = extractvalue {float, float, float, float} %d, 3
  %one = insertelement <4 x float> poison, float %d0, i32 0
  %two = insertelement <4 x float> %one, float %d1, i32 1
  %three = insertelement <4 x float> %two, float %d2, i32 2
  %four = insertelement <4 x float> %three, float %d3, i32 3
  ret <4 x float> %four
}
