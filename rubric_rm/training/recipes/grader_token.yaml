version: 1
description: A grader that answers in one token, on a folder from `prepare-grader --mode token`. One GPU, or a CPU.
trainer: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
gpu_memory_gib: 24
gpus: 1
flags:
  # A response's criteria are stored together, so a micro-batch reads the response once.
  keep_order: true
  share_prompts: true
  adam.lr: 5e-5
  # With the usual momentum the model swings between all Yes and all No, and stops reading the criterion.
  adam.betas: [0.3, 0.95]
  train.batch_size: 24
  train.micro_batch_size: 12
  train.max_epochs: 1
  data.max_len: 2048
  ds.zero_stage: 2
  ds.grad_accum_dtype: fp32
  model.gradient_checkpointing_enable: true
cpu:
  train.micro_batch_size: 24
  ds.zero_stage: 0
  ds.grad_accum_dtype: false
  model.gradient_checkpointing_enable: false
  cpu_autocast: true
  data.max_samples: 4800
