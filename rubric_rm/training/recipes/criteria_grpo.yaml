version: 1
description: GRPO after `criteria_sft`, which teaches the judge which criterion decides. One GPU, or a CPU.
extends: demo_shop_grpo
flags:
  share_prompts: true
  # With a higher rate, less momentum or fewer prompts a step, the judge soon gives one letter to every pair.
  actor.adam.lr: 1e-5
  actor.adam.betas: [0.9, 0.95]
  # At a constant rate the judge leans to one letter and then to the other, up to its last step.
  actor.lr_scheduler: cosine_with_min_lr
  rollout.batch_size: 16
  train.batch_size: 256
  data.max_samples: 4096
  data.max_len: 2048
  rollout.max_new_tokens: 128
  ds.grad_accum_dtype: fp32
cpu:
  ds.grad_accum_dtype: false
  cpu_autocast: true
  data.max_samples: 1280
  # A whole step at once takes a 360M model over 20 GiB.
  rollout.micro_batch_size: 64
  train.micro_batch_size: 64
