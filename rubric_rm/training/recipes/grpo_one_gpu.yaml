version: 1
description: GRPO for a small model, with the actor, the reference and vLLM taking turns on one GPU of 80 GB.
extends: grpo_kl_1e-3
model: Qwen/Qwen2.5-1.5B-Instruct
flags:
  actor.adam.lr: 1e-6
  rollout.n_samples_per_prompt: 8
  rollout.batch_size: 64
  rollout.micro_batch_size: 2
  train.micro_batch_size: 1
  train.max_tokens_per_gpu: 12288
  data.max_len: 5120
  rollout.max_new_tokens: 1024
  actor.num_gpus_per_node: 1
  ref.num_gpus_per_node: 1
  vllm.num_engines: 1
  vllm.gpu_memory_utilization: 0.5
  train.colocate_all: true
