grid:
  precision: [fp32, fp32_strict, tf32, amp_fp16, amp_bf16, fp16, bf16]
