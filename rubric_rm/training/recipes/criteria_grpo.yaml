version: 1
description: GRPO after `criteria_sft`, which teaches the judge which criterion decides. One GPU, or a CPU.
extends: demo_shop_grpo
flags:
  share_prompts: true
  actor.adam.lr: 1e-5
  rollout.n_samples_per_prompt: 8
  rollout.batch_size: 8
  train.batch_size: 64
  data.max_samples: 4096
  data.max_len: 2048
  rollout.max_new_tokens: 128
  ds.grad_accum_dtype: fp32
cpu:
  ds.grad_accum_dtype: false
  cpu_autocast: true
  data.max_samples: 640
  rollout.micro_batch_size: 64
  train.micro_batch_size: 64
