# Sourced by every run script: turns variables into OpenRLHF flags, which docs/reference/settings.md lists.
set -euo pipefail

scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
name=$(basename "$0" .sh)
# The checkout's own environment, unless another is active.
[[ -n ${VIRTUAL_ENV:-}${CONDA_PREFIX:-} || ! -d $scripts/../.venv ]] || PATH=$scripts/../.venv/bin:$PATH

: "${DATA:?set DATA to a folder from rubric-rm prepare, or to a hub id}"
: "${OUT:=runs/$name}"

# These come after a script's own flags, so they win. The older flat names mean the same to every trainer.
settings=(
    ${MODEL:+--pretrain "$MODEL"}
    ${TRAIN_BATCH_SIZE:+--train.batch_size "$TRAIN_BATCH_SIZE"}
    ${MICRO_TRAIN_BATCH_SIZE:+--train.micro_batch_size "$MICRO_TRAIN_BATCH_SIZE"}
    ${MAX_SAMPLES:+--data.max_samples "$MAX_SAMPLES"}
    ${MAX_LEN:+--data.max_len "$MAX_LEN"}
    ${SAVE_STEPS:+--ckpt.save_steps "$SAVE_STEPS"}
    ${SEED:+--train.seed "$SEED"}
    ${WANDB_PROJECT:+--use_wandb --wandb_project "$WANDB_PROJECT"}
)
supervised_settings=(
    --data "$DATA" --out "$OUT"
    ${LEARNING_RATE:+--adam.lr "$LEARNING_RATE"}
    ${settings[@]+"${settings[@]}"}
)
rl_settings=(
    --data.prompt_dataset "$DATA" --verbose_training --verbose_directory "$OUT"
    ${JUDGE:+--judge "$JUDGE"}
    ${REWARD:+--remote_rm_url "$REWARD"}
    ${LEARNING_RATE:+--actor.adam.lr "$LEARNING_RATE"}
    ${ROLLOUT_BATCH_SIZE:+--rollout.batch_size "$ROLLOUT_BATCH_SIZE"}
    ${MICRO_ROLLOUT_BATCH_SIZE:+--rollout.micro_batch_size "$MICRO_ROLLOUT_BATCH_SIZE"}
    ${SAMPLES_PER_PROMPT:+--rollout.n_samples_per_prompt "$SAMPLES_PER_PROMPT"}
    ${MAX_NEW_TOKENS:+--rollout.max_new_tokens "$MAX_NEW_TOKENS"}
    ${ACTOR_NODES:+--actor.num_nodes "$ACTOR_NODES"}
    ${ACTOR_GPUS:+--actor.num_gpus_per_node "$ACTOR_GPUS"}
    ${REF_GPUS:+--ref.num_gpus_per_node "$REF_GPUS"}
    ${VLLM_ENGINES:+--vllm.num_engines "$VLLM_ENGINES"}
    ${settings[@]+"${settings[@]}"}
)

# For a script of several stages, after each training run: a rehearsal leaves no model for the next one.
stop_if_rehearsal() { [[ ! " $* " =~ \ --(dry-run|pilot)[\ =] ]] || exit 0; }

# Runs the `ray job submit` line after a preflight, on the cluster in RAY_ADDRESS or else on a private local head.
with_ray() { exec python -m rubric_rm.with_ray "$@"; }
