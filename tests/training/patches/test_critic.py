"""The critic for vision-language models, on tiny models of real architectures."""

import io

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

from rubric_rm import RubricRMError
from rubric_rm.training.patches.image_critic import ImageCritic, TokensWithImages
from rubric_rm.vision import load_tokenizer, process, render_chat
from tests.tiny_vision_models import picture

ROWS = [
    ("red", (32, 32), "Red."),
    ("blue", (32, 16), "It is a blue one."),
    (None, None, "No picture"),
    ("green", (16, 32), "G"),
]


def sample(processor, colour, size=(32, 32), response="Fine."):
    """Tokens, how many of them are the prompt's, and the inputs for the picture."""
    chat = [{"role": "user", "content": "<image>" * bool(colour) + "Which colour?"}]
    prompt = render_chat(processor, chat, bool(colour), open_turn=True)
    tokens, inputs = processor.tokenizer(prompt)["input_ids"], None
    if colour:
        tokens, inputs = process(processor, prompt, [Image.open(io.BytesIO(picture(colour, size)))])
    return tokens + processor.tokenizer(response)["input_ids"], len(tokens), inputs


def batch(samples):
    """Padded on the right, with one action flag for each token but the first, as OpenRLHF has it."""
    width = max(len(tokens) for tokens, _, _ in samples)
    tokens = torch.tensor([tokens + [0] * (width - len(tokens)) for tokens, _, _ in samples])
    attention = torch.tensor([[int(i < len(row)) for i in range(width)] for row, _, _ in samples])
    actions = torch.tensor([[start <= i < len(row) for i in range(1, width)] for row, start, _ in samples])
    return TokensWithImages(tokens, [inputs for _, _, inputs in samples]), actions, attention


@pytest.fixture
def processor(vision_model):
    return load_tokenizer(str(vision_model))


@pytest.fixture
def critic(vision_model):
    torch.manual_seed(0)
    critic = ImageCritic.load(vision_model).train()
    torch.nn.init.normal_(critic.score.weight)
    return critic


def test_values_change_with_the_image_alone_and_not_by_chance(critic, processor):
    red, blue = (batch([sample(processor, colour)]) for colour in ("red", "blue"))
    assert red[0].tokens.equal(blue[0].tokens)
    assert critic(*red).equal(critic(*red)), "dropout is on"
    assert (critic(*red) - critic(*blue))[red[1]].abs().min() > 1e-4


def test_a_value_precedes_its_action(critic, processor):
    tokens, start, inputs = sample(processor, "red", response="abcdef")
    before = critic(*batch([(tokens, start, inputs)]))[0, start - 1 :]
    tokens[start + 2] += 1
    after = critic(*batch([(tokens, start, inputs)]))[0, start - 1 :]
    assert torch.isclose(before, after).tolist() == [True] * 3 + [False] * (len(before) - 3)


def test_a_padded_batch_equals_its_single_rows(critic, processor):
    samples = [sample(processor, *row) for row in ROWS]
    inputs = batch(samples)
    values = critic(*inputs)
    assert not values[~inputs[1]].any()
    for row, one in zip(values, samples, strict=True):
        alone = critic(*batch([one]))[0]
        torch.testing.assert_close(row[: len(alone)], alone, atol=1e-4, rtol=1e-4)


def test_the_backbone_sees_what_the_actor_sees(critic, processor, vision_model):
    """The processor's own output includes the token types, from which M-RoPE takes its positions."""
    prompt = render_chat(processor, [{"role": "user", "content": "<image>Which colour?"}], 1, open_turn=True)
    inputs = processor(text=[prompt], images=[Image.new("RGB", (32, 16), "red")], return_tensors="pt")
    actor = AutoModelForImageTextToText.from_pretrained(vision_model).eval()
    _, output = critic(*batch([sample(processor, "red", (32, 16), "")]), return_output=True)
    torch.testing.assert_close(actor.lm_head(output.last_hidden_state), actor(**inputs).logits)


def test_gradient_accumulation_equals_one_large_batch(critic, processor):
    """With OpenRLHF's own loss, and its weighting of micro-batches that hold different numbers of actions."""
    from types import SimpleNamespace

    from openrlhf.utils.loss_utils import iter_grad_accum_global_norm

    from tests.training.patches.openrlhf_parts import value_loss

    samples = [sample(processor, *row) for row in ROWS]
    strategy = SimpleNamespace(ds_device_mesh=None, all_reduce=lambda value, **_: value)

    def gradients(size):
        critic.zero_grad()
        parts = [batch(samples[start : start + size]) for start in range(0, len(samples), size)]
        for part, weighting in iter_grad_accum_global_norm(parts, strategy, len(parts), lambda part: part[1]):
            values = critic(*part)
            loss = value_loss()(values, values.detach(), torch.ones_like(values), action_mask=part[1], **weighting)
            (loss / len(parts)).backward()  # as DeepSpeed scales it
        return {name: weight.grad.clone() for name, weight in critic.named_parameters() if weight.grad is not None}

    whole = gradients(4)
    assert any("vis" in name and gradient.any() for name, gradient in whole.items())
    torch.testing.assert_close(gradients(1), whole, atol=1e-3, rtol=1e-3)


def test_it_fits_returns_that_depend_on_the_image_alone(vision_model, processor):
    torch.manual_seed(0)
    critic = ImageCritic.load(vision_model)
    optimizer = torch.optim.Adam(critic.parameters(), lr=2e-3)
    seen = batch([sample(processor, colour) for colour in ((255, 0, 0), (0, 0, 255), (180, 0, 0), (0, 0, 180))])
    returns = torch.tensor([[1.0], [-1.0], [1.0], [-1.0]])
    for _ in range(50):
        (critic(*seen) - returns)[seen[1]].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    unseen = batch([sample(processor, colour) for colour in ((220, 0, 0), (0, 0, 220))])
    assert (critic(*unseen) - returns[:2])[unseen[1]].abs().max() < 0.25


def test_it_saves_and_reloads(critic, processor, tmp_path):
    inputs = batch([sample(processor, *row) for row in ROWS])
    critic.save_pretrained(tmp_path, state_dict=critic.state_dict())
    assert ImageCritic.load(tmp_path)(*inputs).equal(critic(*inputs))


def test_missing_weights_are_an_error_and_not_random(critic, tmp_path):
    weights = critic.state_dict()
    del weights[next(name for name in weights if "q_proj" in name)]
    critic.save_pretrained(tmp_path, state_dict=weights)
    with pytest.raises(RubricRMError, match="lacks weights"):
        ImageCritic.load(tmp_path)
