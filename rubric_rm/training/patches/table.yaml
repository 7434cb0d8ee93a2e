# Every name that is replaced in the memory of OpenRLHF's processes. `rubric-rm doctor --patches` prints this.
# A group's key is the field of `Options` that turns it on, and a wrapper is `module.function`. Where two
# groups wrap one name, the later is the outer. A patch without a wrapper is applied by the one above it.
cpu:
  applies: in CPU mode
  setup: cpu.install_stand_ins
  retired_by: OpenRLHF takes its device, precision and collectives from DeepSpeed's accelerator.
  patches:
    torch.cuda:current_device: [cpu.cpu_device, OpenRLHF moves every tensor to it.]
    torch.cuda:set_device: [cpu.do_nothing, It raises without a GPU.]
    torch.cuda:synchronize: [cpu.do_nothing, It raises without a GPU.]
    torch.cuda:current_stream: [cpu.do_nothing, The weight sync asks for one.]
    torch.nn.modules.linear:Linear.forward:
      [cpu.linear_on_onednn, MKL multiplies at half of oneDNN's speed on AMD's CPUs., torch chooses the faster of the two.]
    openrlhf.utils.deepspeed.deepspeed:init_device_mesh: [cpu.cpu_mesh, The mesh is always asked for on CUDA.]
    openrlhf.utils.utils:convert_to_torch_dtype: [cpu.float32, Most CPUs multiply bfloat16 matrices many times slower.]
    openrlhf.utils.deepspeed.deepspeed_utils:get_train_ds_config: [cpu.cpu_ds_config, It asks for bf16 and CUDA's Adam.]
    openrlhf.utils.deepspeed.deepspeed_utils:get_eval_ds_config: [cpu.cpu_ds_config, It asks for bf16.]
    openrlhf.utils.deepspeed.deepspeed:DeepspeedStrategy.moving_average: [cpu.average_on_cpu, It is told to use CUDA.]
    openrlhf.utils.distributed_util:stateless_init_process_group: [cpu.gloo_group, It sends weights over vLLM's NCCL.]
    openrlhf.trainer.ppo_utils.replay_buffer:NaiveReplayBuffer.__init__: [cpu.buffer_on_cpu, It names a CUDA device.]
    openrlhf.utils.utils:get_strategy: [cpu.without_packing, Dynamic batches turn on packing and flash-attn.]
    openrlhf.utils.vlm_utils:dedup_media_tokens:
      [cpu.keep_tokens, vLLM expands an image's placeholder again and the CPU engine does not.]
    deepspeed.runtime.engine:DeepSpeedEngine._take_model_step:
      [cpu.note_gradient_norm, Only ZeRO keeps the gradient's norm in float32., DeepSpeed keeps it at every stage.]
    deepspeed.comm.torch:build_shm_op:
      [cpu.do_nothing, It compiles an optional all-reduce on first use., DeepSpeed gets a switch for it.]
    torch.distributed.rendezvous:_create_c10d_store:
      [cpu.store_on_own_address, The store listens on every interface., torch binds the address that it is given.]
run_folder:
  applies: in every run
  retired_by: OpenRLHF's trainers take callbacks for steps, evaluations and saves.
  patches:
    openrlhf.trainer.ppo_trainer:BasePPOTrainer.__init__:
      [recorder.watch_trainer, Ray copies the next two into its actor class before they could be wrapped there.]
    openrlhf.trainer.ppo_trainer:BasePPOTrainer.train_step: [null, A step's rollouts and figures are saved.]
    openrlhf.trainer.ppo_trainer:BasePPOTrainer.save_best_checkpoint: [null, Held-out figures and answers are saved and audited.]
    openrlhf.trainer.ray.ppo_actor:ActorPPOTrainer.ppo_train:
      [recorder.count_optimizer_steps, A step is logged even when the optimizer took none.]
    openrlhf.trainer.ppo_trainer:compute_eval_metrics:
      [recorder.add_held_out_accuracy, It leaves out a reward's extra logs and the samples.]
    openrlhf.utils.agent:SingleTurnAgentExecutor.execute: [recorder.ask_for_logprobs, The samples' log-probabilities give the entropy.]
    openrlhf.trainer.sft_trainer:SFTTrainer.save_logs_and_checkpoints:
      [recorder.after_supervised_step, The loss is saved.]
    openrlhf.trainer.dpo_trainer:DPOTrainer.save_logs_and_checkpoints:
      [recorder.after_supervised_step, The loss is saved.]
    openrlhf.utils.deepspeed.deepspeed:DeepspeedStrategy.save_model:
      [recorder.after_save, Each model records its format. Old copies are removed.]
guard_rewards:
  applies: with a reward file or server
  retired_by: OpenRLHF raises a reward's error, and reads a server's token from the environment.
  patches:
    openrlhf.utils.agent:SingleTurnAgentExecutor.__init__:
      [rewards.add_token, A token among the arguments would be printed.]
    openrlhf.utils.agent:SingleTurnAgentExecutor._fetch_rewards_via_func:
      [rewards.note_error, Its caller hides the error and takes no bare tensor.]
    openrlhf.utils.agent:SingleTurnAgentExecutor.execute:
      [rewards.stop_without_reward, A missing reward would end the run a step later with another message.]
policy_prompts:
  applies: for a policy under Ray
  retired_by: OpenRLHF takes any JSON value as a label.
  patches:
    openrlhf.datasets.utils:load_dataset: [driver.load_samples, It turns references into dates and floats.]
    openrlhf.datasets.prompts_dataset:PromptDataset.__init__:
      [driver.unpack_samples, Its rows are those samples as JSON.]
consistency:
  applies: with --position_consistency
  retired_by: OpenRLHF lets an agent see all of a prompt's samples together.
  patches:
    openrlhf.utils.agent:SingleTurnAgentExecutor.execute:
      [rewards.in_both_orders, Every second sample is shown swapped.]
share_prompts:
  applies: with --share_prompts true, the default wherever it saves work
  retired_by: OpenRLHF shares prefixes in its training passes.
  patches:
    openrlhf.models.actor:Actor.forward: [sharing.shared_forward, It reads a prompt again for each sample.]
    openrlhf.utils.loss_utils:iter_grad_accum_global_norm:
      [sharing.note_loss_masks, The supervised trainer does not tell the model which tokens its loss is over.]
    openrlhf.trainer.ray.ppo_actor:ActorPPOTrainer.__init__:
      [sharing.note_trainer, Its settings say which passes can go.]
    openrlhf.trainer.ray.ppo_actor:ActorPPOTrainer.training_step:
      [sharing.note_experience, The training pass fills in the old log-probabilities.]
    openrlhf.trainer.ray.ppo_actor:ActorPPOTrainer.ppo_train: [sharing.end_rollout, The next rollout decides afresh.]
    openrlhf.trainer.ppo_utils.replay_buffer:NaiveReplayBuffer.setup_dynamic_batch:
      [sharing.batch_by_trees, It counts a prompt's tokens once for each sample.]
    openrlhf.trainer.ray.ppo_actor:DataLoader:
      [sharing.keep_groups_together, A shuffle would scatter a prompt's samples over micro-batches.]
images:
  applies: with images
  retired_by: OpenRLHF has a vision-language critic.
  patches:
    openrlhf.utils.utils:get_strategy: [images.restore_limit, The checks just before it refuse images beside a critic.]
    openrlhf.models.model:get_llm_for_sequence_regression: [images.build_critic, Its critic takes text alone.]
    openrlhf.trainer.ppo_utils.experience_maker:RemoteExperienceMaker.make_experience:
      [images.remember_images, Only this call has a batch's images.]
    openrlhf.trainer.ppo_utils.experience_maker:RemoteExperienceMaker._dispatch_forward:
      [images.send_images, It sends the critic tokens alone.]
    openrlhf.trainer.ray.ppo_critic:CriticPPOTrainer.training_step: [images.train_on_images, It passes on tokens alone.]
    openrlhf.utils.deepspeed.deepspeed:DeepspeedStrategy.save_model:
      [images.save_with_processor, The actor is saved with its text tokenizer alone., OpenRLHF saves the processor.]
    openrlhf.utils.vlm_utils:merge_mm_train_inputs:
      [images.merge_images, It fails on images with different numbers of tiles., OpenRLHF pads them.]
keep_order:
  applies: with --keep_order
  retired_by: OpenRLHF's trainers get a flag for it.
  patches:
    openrlhf.utils.deepspeed.deepspeed:DeepspeedStrategy.setup_dataloader:
      [driver.without_shuffling, A shuffle would part the two orders of a pair.]
dpo:
  applies: in DPO
  retired_by: a prepared dataset stores tool calls as OpenAI's messages do.
  patches:
    openrlhf.datasets.reward_dataset:preprocess_data:
      [driver.with_calls_as_text, A chat template may leave out a turn whose role is tool_call.]
under_ray:
  applies: in every run under Ray
  retired_by: OpenRLHF deals out whole groups in the order of their prompts.
  patches:
    openrlhf.trainer.ppo_utils.samples_generator:SamplesGenerator._generate_vllm:
      [batches.in_dispatch_order, The groups with the shortest outputs would fill the first optimizer steps.]
    openrlhf.trainer.ppo_utils.experience_maker:RemoteExperienceMaker.split_rollout_samples:
      [batches.split_for_reading, Its dynamic batches part each prompt's samples and take quadratic time.]
    openrlhf.trainer.ppo_utils.experience:balance_experiences:
      [batches.deal_to_ranks, It orders a rollout's optimizer steps by length.]
    openrlhf.trainer.ppo_utils.length_penalty:apply_length_penalties:
      - batches.even_out_equal_rewards
      - A rounding error would give a group of equal rewards an advantage of 10.
      - OpenRLHF gives such a group none.
    openrlhf.utils.deepspeed.deepspeed:DeepspeedStrategy.load_ckpt:
      - driver.forget_host_buffers
      - After a resume Adam's moments would not leave the GPU.
      - DeepSpeed keeps its host buffers out of a checkpoint.
    openrlhf.trainer.ray.vllm_engine:create_vllm_engines:
      - driver.create_and_watch
      - The actor would wait for ever for an engine that failed to start.
      - OpenRLHF waits for its engines to start.
    openrlhf.trainer.ppo_utils.samples_generator:SamplesGenerator.__init__:
      - driver.send_tokenizer_once
      - An engine would unpickle the tokenizer for each prompt.
      - OpenRLHF's engines keep their own.
