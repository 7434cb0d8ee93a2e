version: 1
description: GRPO for a 1.5B judge on one GPU of 24 GB, with Adam in the host's memory and no reference model.
extends: grpo_one_gpu
gpu_memory_gib: 24
flags:
  algo.kl.init_coef: 0
  algo.kl.use_loss: false
  data.max_len: 3072
  rollout.max_new_tokens: 768
  # Each micro-batch moves all gradients to the host and back, so one holds a whole group.
  train.max_tokens_per_gpu: 8192
  vllm.gpu_memory_utilization: 0.35
  ds.adam_offload: true
