#!/usr/bin/env bash
# Trains a judge and a rubric writer in turns, each while the other stays fixed, as Rubric-ARM does.
#   DATA=preferences.jsonl MODEL=runs/cold_start/model OUT=runs/alternate ROUNDS=2 run_scripts/alternate.sh [flags]
# MODEL starts both, and must already write a shared-rubric format. For a hub id, name that format in FORMAT.
# DATA='part_{round}.jsonl' gives each round its own pairs. JUDGE_RECIPE and WRITER_RECIPE choose the recipes, and the
# flags and the run scripts' other variables go to every training run. The same command resumes.
source "$(dirname "$0")/common.sh"

writer=${MODEL:?set MODEL to a judge in a shared-rubric format}
judge=$MODEL
format=${FORMAT:-$MODEL}
flags=("$@")
rounds=${ROUNDS:-2}
[[ $rounds =~ ^[1-9][0-9]*$ ]] || { echo "ROUNDS is $rounds. Give a whole number, such as 2." >&2; exit 2; }

# RECIPE MODEL OUT [JUDGE], on this round's pairs. Each of the two runs has its own reward.
train() (
    MODEL=$2 OUT=$3 JUDGE=${4:-} DATA=$here/pairs REWARD=
    source "$scripts/common.sh"
    with_ray ray job submit -- python -m rubric_rm.train_ppo_ray --recipe "$1" "${rl_settings[@]}" \
        ${flags[@]+"${flags[@]}"}
)

# The judge goes first, since a writer learns nothing from a judge that ignores rubrics.
for round in $(seq "$rounds"); do
    here=$OUT/round_$round
    python -m rubric_rm rubrics "${DATA//\{round\}/$round}" --judge "$writer" --format "$format" \
        --out "$here/rubrics" --max-new-tokens "${MAX_NEW_TOKENS:-512}"
    python -m rubric_rm prepare "$here/rubrics" --format "$format" --out "$here/pairs"
    train "${JUDGE_RECIPE:-grpo_kl_1e-3}" "$judge" "$here/judge"
    stop_if_rehearsal "${flags[*]:-}"
    judge=$here/judge/model
    train "${WRITER_RECIPE:-rubric_writer}" "$writer" "$here/writer" "$judge"
    writer=$here/writer/model
done

printf 'The judge is in %s, and the writer in %s.\n' "$judge" "$writer"
