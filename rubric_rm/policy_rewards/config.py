"""The settings of a policy reward. NeMo Gym's `genrm_compare` keys keep their names and defaults."""

from __future__ import annotations

import difflib
import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from rubric_rm.core.criterion import Pitfalls
from rubric_rm.core.errors import RubricRMError, error_at
from rubric_rm.core.folders import check_version
from rubric_rm.core.rubric import Rubric
from rubric_rm.formats.prompt_files import read_text_file
from rubric_rm.readers.rubrics import read_rubric, read_rubric_text

LARGEST_COHORT = 256
_VERSION = 1
_Count = Annotated[int, Field(ge=1)]
_Seconds = Annotated[float, Field(ge=0)]


class PolicyRewardConfig(BaseModel):
    """The settings of a policy's reward, and of the reward server. Every key is optional."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    version: int = _VERSION
    """The version of the settings file. A newer one is refused."""

    judge: str | None = None
    """The judge, as a model folder, a hub id, or the URLs of its replicas with commas between them."""
    model: str | None = None
    """The model's name, on a server that has several."""
    format: str | None = None
    """The judge format. Unset, it is the one recorded with the judge, else `rubric`."""
    max_new_tokens: _Count | None = None
    """The most tokens in one judgment. Unset, it is the `Judge`'s own, which is 4096 by default."""
    temperature: Annotated[float, Field(ge=0)] | None = None
    """The judge's sampling temperature. Unset, it is the `Judge`'s own, which is 0 (greedy) by default."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of the likeliest tokens to sample from. Unset, it is the `Judge`'s own, which is 1 by default."""
    concurrency: _Count = 256
    """The most calls in flight to each replica."""
    extra_body: dict[str, Any] = {}
    """Fields to add to each request to a server."""
    engine_args: dict[str, Any] = {}
    """Arguments of `vllm.LLM` for a local judge."""
    replicas: _Count = 1
    """How many copies of a local judge its Ray pool holds."""
    tensor_parallel_size: _Count = 1
    """How many GPUs each of those copies takes."""

    num_rollouts_per_prompt: Annotated[int, Field(ge=0, le=LARGEST_COHORT)] = 1
    """How many samples of one prompt the reward server waits for."""
    comparison_strategy: Literal["circular", "all_pairs", "swiss"] = "circular"
    """Which pairs of a group are judged: each response with the next, all of them, or a Swiss tournament's."""
    comparison_budget: Annotated[int, Field(ge=1, le=4096)] | None = None
    """How many calls a group may take under `swiss`. Unset, it is 3 for each response."""
    num_judges_per_comparison: Annotated[int, Field(ge=1, le=64)] = 1
    """How many passes are made over a fixed schedule. Every other pass swaps the responses."""
    verdict_probabilities: bool | None = None
    """Score by the verdict's probability, where the judge gives one. Unset, this is on only under `swiss`."""
    rubric: str | None = None
    """The text of a rubric for every prompt that has none of its own."""
    rubric_file: str | None = None
    """A file that holds that rubric. Set this or `rubric`, and not both."""
    use_row_rubrics: bool = True
    """Show a judge of pairs the rubric that a row of the data has."""
    pitfalls: Pitfalls = "faults"
    """Whether the pitfalls of Rubrics as Rewards subtract, as `faults`, or add, as in its `paper`."""
    use_principle: bool = False
    """Show the judge a principle, which is a standard to apply: the request's own, or else `default_principle`."""
    default_principle: str = (
        "Work out a good answer yourself before you read the responses. Errors weigh most. Then prefer the response "
        "that helps more, stays on the request, leaves out nothing that is needed, and wastes fewer words. Count "
        "originality where the request calls for it."
    )
    """The principle for a request that has none."""
    aggregator_method: Literal["simple_tiebreaker"] = "simple_tiebreaker"
    """How comparisons become scores. NeMo Gym has only this method, and the key is kept for its files."""
    reasoning_bonus: float = 0
    """What the response with the group's shortest reasoning gains, if its score is within `top_percentile`."""
    answer_bonus: float = 0
    """What the response with the group's shortest answer gains, if its score is within `top_percentile`."""
    top_percentile: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The share of a group, counted from the best, that can earn the two bonuses."""
    group_reasoning_length_penalty_coeff: float = 0
    """A reward gains this times (mean - own) / (max - min) of the group's reasoning lengths, in characters."""
    group_answer_length_penalty_coeff: float = 0
    """A reward gains this times (mean - own) / (max - min) of the group's answer lengths, in characters."""
    group_style_penalty_coeff: float = 0
    """A reward gains this times (mean - own) / (max - min) of the density of headers, lists, bold and emoji."""
    default_score: float = 3.0
    """The score that stands in where a `genrm` judge leaves one out, and the reward if nothing was compared."""
    default_ranking: float = 3.5
    """The ranking that stands in where a `genrm` judge leaves it out."""
    genrm_parse_retries: Annotated[int, Field(ge=0)] = 3
    """How often to ask again after a reply that cannot be parsed, in any format."""
    genrm_parse_retry_sleep_s: _Seconds = 0.2
    """The seconds to wait before each of those tries."""
    debug_logging: bool = False
    """Log all that the judge is shown, and all that it writes."""

    # Together these two stay under the 905 s after which OpenRLHF gives up on a reward server.
    cohort_timeout_s: Annotated[float, Field(gt=0)] = 300
    """The seconds that the reward server waits for a group's members, before it judges those that came."""
    judge_timeout_s: Annotated[float, Field(gt=0)] = 540
    """The seconds allowed for a full group's comparisons, or for one other judgment, time in the queue included."""
    judge_request_timeout_s: Annotated[float, Field(gt=0)] | None = None
    """The seconds after which one call, or a silent replica, counts as hung. `judge_timeout_s` also bounds it."""
    outage_timeout_s: _Seconds = 120
    """The seconds for which a lost call is asked again. If the judge gives nothing usable so long, the run stops."""

    grading_mode: Literal["criteria", "token", "levels", "rating"] | None = None
    """How a grader is asked, as with `grade --mode`. Unset, it is the mode recorded with it, else `criteria`."""
    criteria_per_call: _Count = 1
    """How many criteria a grader is asked about in one call."""

    weight: float = 1
    """With your own agent, what the judge's reward is multiplied by before it is added to the agent's."""

    verifier_template: str | None = None
    """A file with your own question for the verifier, with `{reference}` in it."""
    math_verify: bool = False
    """Accept a boxed answer that is exactly the reference, and ask the judge only about the rest."""
    log_dir: str | None = None
    """The folder where the verifier logs each sample. In a training run it is `verifier/` in the run's folder."""

    @property
    def uses_probabilities(self) -> bool:
        """Gym's schedules keep to hard verdicts unless asked, so that they pay what Gym pays."""
        return self.comparison_strategy == "swiss" if self.verdict_probabilities is None else self.verdict_probabilities

    def default_rubric(self) -> Rubric | None:
        """The criteria for a prompt that has none of its own."""
        if self.rubric_file:
            return read_rubric(Path(self.rubric_file), self.pitfalls)
        return Rubric.of(self.rubric, "The setting `rubric`", pitfalls=self.pitfalls) if self.rubric else None

    def rubric_for_pairs(self) -> str | None:
        """The text that a judge of pairs is shown for a prompt that has no rubric of its own."""
        return read_rubric_text(Path(self.rubric_file), self.pitfalls) if self.rubric_file else self.rubric

    @field_validator("extra_body", "engine_args", mode="before")
    @classmethod
    def _from_json(cls, value: Any) -> Any:
        return json.loads(value) if isinstance(value, str) else value

    @field_validator("rubric")
    @classmethod
    def _is_text(cls, rubric: str | None) -> str | None:
        if rubric and os.path.isfile(rubric):  # noqa: PTH113 (Path raises on a long text)
            raise ValueError("give the rubric's text, and not the name of its file, which goes in `rubric_file`")
        return rubric

    @field_validator("rubric_file")
    @classmethod
    def _only_one_rubric(cls, file: str | None, known: ValidationInfo) -> str | None:
        if file and known.data.get("rubric"):
            raise ValueError("`rubric` is set too. Keep one of them")
        return file

    @field_validator("comparison_budget")
    @classmethod
    def _only_for_swiss(cls, budget: int | None, known: ValidationInfo) -> int | None:
        if budget and known.data.get("comparison_strategy") != "swiss":
            raise ValueError("a budget needs `comparison_strategy: swiss`")
        return budget

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None, **overrides: Any) -> PolicyRewardConfig:
        """Read a YAML file, flat or in Gym's nesting. `overrides` that are not None win over it."""
        given = {key: value for key, value in overrides.items() if value is not None}
        try:
            return cls.model_validate({**(_read(os.fspath(path)) if path else {}), **given})
        except ValidationError as error:
            first = error.errors()[0]
            key = str(first["loc"][0])
            place = f"{path}: " if path and key not in given else ""
            if first["type"] != "extra_forbidden":
                raise RubricRMError(f"{place}`{key}` cannot be {first['input']!r:.100}. {first['msg']}.") from None
            close = difflib.get_close_matches(key, cls.model_fields, 1)
            hint = f"Did you mean `{close[0]}`?" if close else f"The keys are {', '.join(cls.model_fields)}."
            raise RubricRMError(f"{place}`{key}` is not a reward setting. {hint}") from None


def _read(path: str) -> dict[str, Any]:
    try:
        content = yaml.safe_load(read_text_file(path, "configuration"))
    except yaml.YAMLError as error:
        raise RubricRMError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict | None):
        raise RubricRMError(f"{path} holds no `key: value` lines. Write, say, `num_rollouts_per_prompt: 8`.")
    with error_at(path):
        keys = _flatten_gym(content or {})
    if isinstance(keys.get("version"), int):
        check_version(path, keys["version"], _VERSION)
    for key in ("verifier_template", "rubric_file"):
        if isinstance(file := keys.get(key), str):
            keys[key] = str(Path(path).resolve().parent / Path(file).expanduser())
    return keys


def call_timeout_s(config: PolicyRewardConfig, *, has_second_try: bool) -> float:
    """How long a call may go unanswered. A replica that hangs must leave time for another, or for its replacement."""
    longest = config.judge_timeout_s / (2 if has_second_try else 1)
    return min(longest, config.judge_request_timeout_s or longest)


def engine_arguments(config: PolicyRewardConfig) -> dict[str, object]:
    if config.tensor_parallel_size == 1:
        return config.engine_args
    # "mp" keeps the shards on this process's own GPUs, where vLLM under Ray would ask the cluster for more.
    split = {"tensor_parallel_size": config.tensor_parallel_size, "distributed_executor_backend": "mp"}
    return split | config.engine_args


_METADATA = ("name", "entrypoint", "domain", "verified", "description", "value", "host", "port", "num_workers")
# These size a store of finished groups and open a protocol, which only Gym's own server has.
_GYM_ONLY = ("cohort_result_ttl_s", "max_terminal_cohorts", "expose_tools_over_mcp")
_DEADLINES = {"cohort_collection_timeout_s": "cohort_timeout_s", "cohort_evaluation_timeout_s": "judge_timeout_s"}
_SAMPLING = {"max_output_tokens": "max_new_tokens", "temperature": "temperature", "top_p": "top_p"}
_POOL = {"data_parallel_size": "replicas", "tensor_parallel_size": "tensor_parallel_size"}


def _flatten_gym(content: dict[str, Any]) -> dict[str, Any]:
    """NeMo Gym's nested YAML as flat keys."""
    keys = {key: value for key, value in _compare_block(content).items() if key not in _METADATA + _GYM_ONLY}
    deadlines = {ours: keys.pop(theirs, None) for theirs, ours in _DEADLINES.items()}
    model = _model_block(content, _mapping(keys.pop("genrm_model_server", None)).get("name"))
    if model.get("supports_principle_role") is False:
        keys["use_principle"] = False  # Gym drops the principle for such a judge
    sampling = _mapping(keys.pop("genrm_responses_create_params", None))
    serving = _mapping(model.get("vllm_serve_kwargs"))
    inherited = {ours: sampling[theirs] for theirs, ours in _SAMPLING.items() if theirs in sampling}
    inherited |= {ours: serving[theirs] for theirs, ours in _POOL.items() if theirs in serving}
    inherited |= {key: seconds for key, seconds in deadlines.items() if seconds is not None}
    return inherited | keys


def _compare_block(content: dict[str, Any]) -> dict[str, Any]:
    """The `genrm_compare` settings, however many of the levels around them the file has."""
    groups = [content, *(_mapping(level).get("resources_servers") for level in (content, *content.values()))]
    blocks = [_mapping(group)["genrm_compare"] for group in groups if "genrm_compare" in _mapping(group)]
    if len(blocks) > 1:
        raise RubricRMError("It has several `genrm_compare` blocks. Keep one.")
    if blocks and not isinstance(blocks[0], dict | None):
        raise RubricRMError("`genrm_compare` holds no `key: value` lines. Indent its settings under it.")
    if not blocks:
        return content
    # Gym's top level holds servers, which are mappings, and values for its own ${...}. Settings may stand beside them.
    return _mapping(blocks[0]) | {
        key: value for key, value in content.items() if key in PolicyRewardConfig.model_fields
    }


def _model_block(content: dict[str, Any], name: object) -> dict[str, Any]:
    models = _mapping(_mapping(content.get(str(name))).get("responses_api_models"))
    return _mapping(next(iter(models.values()), None))


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
