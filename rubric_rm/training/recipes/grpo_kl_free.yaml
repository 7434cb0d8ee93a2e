version: 1
description: GRPO without a KL penalty, as published for Rubric-RM. 8 GPUs.
trainer: ppo
model: meta-llama/Llama-3.1-8B-Instruct
gpu_memory_gib: 80
flags:
  algo.advantage.estimator: group_norm
  algo.kl.init_coef: 0
  actor.adam.lr: 1e-6
  rollout.n_samples_per_prompt: 7
  rollout.batch_size: 1024
  train.batch_size: 128
  # Memory follows a micro-batch's tokens and not its samples. A shared prompt counts once.
  train.dynamic_batch_enable: true
  train.max_tokens_per_gpu: 16384
  rollout.micro_batch_size: 2
  train.micro_batch_size: 2
  train.max_epochs: 1
  data.max_samples: 100000
  data.max_len: 8898 # 6,850 for the prompt
  rollout.max_new_tokens: 2048
  actor.num_nodes: 1
  # Generation and training take turns on every GPU.
  train.colocate_all: true
  actor.num_gpus_per_node: 8
  vllm.num_engines: 8
  vllm.tensor_parallel_size: 1
  vllm.gpu_memory_utilization: 0.6
  vllm.enable_sleep: true
  vllm.enable_prefix_caching: true
  ds.enable_sleep: true
  ds.zero_stage: 3 # below it, dynamic batches lose gradients
  ds.param_dtype: bf16
  ds.grad_accum_dtype: fp32
  ds.packing_samples: true
  actor.gradient_checkpointing_enable: true
  ckpt.save_steps: auto
  ckpt.max_num: 2
  ckpt.save_hf: true
  eval.steps: auto
  eval.n_samples_per_prompt: 1
  eval.temperature: 0
apart: # the published layout
  train.colocate_all: false
  actor.num_gpus_per_node: 4
  vllm.num_engines: 4
  vllm.gpu_memory_utilization: false
  vllm.enable_sleep: false
  ds.enable_sleep: false
  ds.adam_offload: true
cpu:
  actor.model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  actor.num_nodes: 1
  ref.num_nodes: 1
  rollout.n_samples_per_prompt: 4
  rollout.batch_size: 4
  rollout.micro_batch_size: 4
  train.batch_size: 16
  train.micro_batch_size: 4
  rollout.max_new_tokens: 128
  actor.gradient_checkpointing_enable: false
  train.dynamic_batch_enable: false
  vllm.enable_prefix_caching: false
  ds.grad_accum_dtype: false
  ckpt.save_hf: false
