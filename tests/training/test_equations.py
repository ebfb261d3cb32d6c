"""The trainer against the equations, written out with stock transformers."""

import pytest
import torch
from datasets import Dataset
from torch.nn.functional import cross_entropy, logsigmoid
from trl import DPOConfig, DPOTrainer

from tests import tiny
from tests.training.helpers import (
    CHOSEN,
    PAPER,
    PLAIN_SGD,
    PROMPT,
    changed,
    given_pairs,
    logged,
    pictures,
    stock,
    token_log_probs,
    trainer_for,
    weights,
)
from trl_adpo import DataCollatorForAdPO
from trl_adpo.images import to_image, to_picture
from trl_adpo.models import wrap
from trl_adpo.training.config import TRL_LOSSES
from trl_adpo.training.losses import first_differing_sentence
from trl_adpo.training.rows import read_rows

BETA = 0.1


def row_terms(model, reference, processor, row):
    pairs = [(row["image"], row["chosen"]), (row["adversarial_image"], row["rejected"])]
    policy = [token_log_probs(model, processor, *pair) for pair in pairs]
    with torch.no_grad():
        original = [token_log_probs(reference, processor, *pair) for pair in pairs]
    return policy, original, token_log_probs(model, processor, row["adversarial_image"], row["chosen"])


def eq_4_and_5(model, reference, processor, rows):
    preference, adversarial = [], []
    for row in rows:
        (chosen, rejected), (ref_chosen, ref_rejected), under_attack = row_terms(model, reference, processor, row)
        preference.append(-logsigmoid(BETA * (chosen - ref_chosen).sum() - BETA * (rejected - ref_rejected).sum()))
        adversarial.append(-under_attack.sum())
    return torch.stack(preference).mean(), torch.stack(adversarial).mean()


def assert_follows_eq_6(trainer, folder, batches, lm_weight):
    (model, processor), (reference, _) = stock(folder), stock(folder)
    optimizer = torch.optim.SGD(model.model.vision_tower.parameters(), PLAIN_SGD["learning_rate"])
    for step, rows in enumerate(batches):
        preference, adversarial = eq_4_and_5(model, reference, processor, rows)
        loss = preference + lm_weight * adversarial
        for name, value in {"loss/preference": preference, "loss/adversarial": adversarial, "loss": loss}.items():
            assert logged(trainer, name)[step] == pytest.approx(value.item(), abs=1e-4)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert changed(weights(reference), weights(model))
    torch.testing.assert_close(weights(trainer.model), weights(model), atol=2e-6, rtol=0)


def test_given_pairs_follow_eq_4_to_6(saved, tmp_path):
    trainer = trainer_for(saved("llava"), tmp_path, given_pairs(), max_steps=3, lm_weight=0.7, **PAPER, **PLAIN_SGD)
    trainer.train()
    assert_follows_eq_6(trainer, saved("llava"), [given_pairs()] * 3, 0.7)


def test_online_pairs_follow_eq_4_to_6(saved, tmp_path):
    trainer = trainer_for(saved("llava"), tmp_path, max_steps=3, epsilon=16 / 255, **PAPER, **PLAIN_SGD)
    pair, batches = trainer.data_collator.pair, []

    def recording(*args):
        made = pair(*args)
        clean, attacked = (map(to_image, pictures) for pictures in (made.clean, made.attacked))
        columns = zip(clean, attacked, made.chosen, made.rejected, strict=True)
        batches.append(
            [dict(zip(("image", "adversarial_image", "chosen", "rejected"), row, strict=True)) for row in columns]
        )
        return made

    trainer.data_collator.pair = recording
    trainer.train()
    assert any(row["chosen"] != row["rejected"] for rows in batches for row in rows)
    assert_follows_eq_6(trainer, saved("llava"), batches, 1.0)


@pytest.mark.parametrize("dataset", [given_pairs, pictures])
@pytest.mark.parametrize("pair_every", [3, 4])
def test_batch_4x1_equals_1x4(saved, tmp_path, dataset, pair_every):
    results = []
    for size, accumulation in ((4, 1), (1, 4)):
        sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
        trainer = trainer_for(saved("llava"), tmp_path, dataset(), pair_every=pair_every, **sizes, **PLAIN_SGD)
        trainer.train()
        results.append((weights(trainer.model), logged(trainer, "loss")))
    torch.testing.assert_close(results[0], results[1], atol=1e-5, rtol=1e-5)


def one_batch(saved, tmp_path, dataset, **settings):
    """The trainer's metrics and gradients on one batch, with a reference that differs from the policy."""
    (model, processor), (reference, _) = stock(saved("llava", tower_seed=1)), stock(saved("llava"))
    extra = {"ref_model": reference, "processing_class": processor}
    trainer = trainer_for(model, tmp_path, dataset, extra=extra, **(PAPER | settings))
    loss, metrics = trainer.compute_loss(model, trainer.data_collator(list(dataset)), return_outputs=True)
    return loss, metrics, (stock(saved("llava", tower_seed=1))[0], reference, processor), model


def assert_same_loss_and_gradient(loss, model, expected, twin):
    torch.testing.assert_close(loss, expected, atol=1e-4, rtol=1e-4)
    gradients = [
        torch.autograd.grad(value, owner.model.vision_tower.embeddings.patch_embedding.weight)[0]
        for value, owner in ((loss, model), (expected, twin))
    ]
    assert gradients[1].any()
    torch.testing.assert_close(*gradients, atol=1e-4 * gradients[1].abs().max().item(), rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        *({"loss_type": name} for name in TRL_LOSSES if name not in ("exo_pair", "robust", "udpo")),
        *({"loss_type": name, "label_smoothing": 0.1} for name in ("exo_pair", "robust", "udpo")),
        {"loss_type": ["sigmoid", "ipo"], "loss_weights": [0.8, 0.3]},
        {"ld_alpha": 0.5},
        {"use_weighting": True},
        {"f_divergence_type": "js_divergence"},
    ],
    ids=str,
)
def test_trl_variants_match_dpo_trainer(saved, tmp_path, settings):
    """With the same image on both sides, Eq. 4 is plain DPO, which stock DPOTrainer computes from end to end."""
    rows = given_pairs().remove_columns("adversarial_image")
    dataset = Dataset.from_list([{**row, "adversarial_image": row["image"]} for row in rows])
    loss, metrics, (twin, reference, processor), model = one_batch(saved, tmp_path, dataset, lm_weight=0, **settings)

    def conversation(row):
        answers = {name: [{"role": "assistant", "content": row[name]}] for name in ("chosen", "rejected")}
        return {"images": [row["image"]], "prompt": [{"role": "user", "content": PROMPT}], **answers}

    theirs = Dataset.from_list([conversation(row) for row in rows])
    args = DPOConfig(str(tmp_path), bf16=False, use_cpu=True, max_length=None, **settings)
    dpo = DPOTrainer(twin, reference, args, train_dataset=theirs, processing_class=processor)
    assert_same_loss_and_gradient(loss, model, dpo.compute_loss(twin.train(), dpo.data_collator(list(theirs))), twin)
    for name, values in dpo._metrics["train"].items():
        if name != "num_tokens":
            assert metrics[name] == pytest.approx(values[0], abs=1e-3), name


@pytest.mark.parametrize("swap", [False, True])
def test_kto(saved, tmp_path, swap):
    rows = list(given_pairs())
    seeds = (0, 1) if swap else (1, 0)
    (model, processor), (twin, _), (reference, _) = (stock(saved("llava", tower_seed=seeds[at])) for at in (0, 0, 1))
    extra = {"ref_model": reference, "processing_class": processor}
    trainer = trainer_for(model, tmp_path, given_pairs(), extra=extra, loss_type="kto", lm_weight=0, **PAPER)
    loss, metrics = trainer.compute_loss(model, trainer.data_collator(rows), return_outputs=True)

    def ratio(image, answer):
        return (
            token_log_probs(twin, processor, image, answer) - token_log_probs(reference, processor, image, answer)
        ).sum()

    images = [row[name] for name in ("image", "adversarial_image") for row in rows]
    answers = [row[name] for name in ("chosen", "rejected") for row in rows]
    kl = torch.stack([ratio(images[at], answers[at - 1]) for at in range(8)]).mean().detach().clamp(min=0)
    ratios = torch.stack([ratio(*pair) for pair in zip(images, answers, strict=True)])
    expected = torch.cat(
        [1 - torch.sigmoid(BETA * (ratios[:4] - kl)), 1 - torch.sigmoid(BETA * (kl - ratios[4:]))]
    ).mean()
    assert metrics["kl"] == pytest.approx(kl.item(), abs=1e-4)  # swapping the models flips its sign: one is clamped
    assert_same_loss_and_gradient(loss, model, expected, twin)


def test_simpo(saved, tmp_path):
    loss, _, twins, model = one_batch(
        saved, tmp_path, given_pairs(), loss_type="simpo", beta=2.0, simpo_gamma=0.7, lm_weight=0
    )
    rows = [row_terms(*twins, row)[0] for row in given_pairs()]
    expected = torch.stack(
        [-logsigmoid(2.0 * (chosen.mean() - rejected.mean()) - 0.7) for chosen, rejected in rows]
    ).mean()
    assert_same_loss_and_gradient(loss, model, expected, twins[0])


def test_step_dpo(saved, tmp_path):
    loss, _, twins, model = one_batch(saved, tmp_path, given_pairs(), loss_type="step_dpo", lm_weight=0)
    terms = []
    for row, start in zip(given_pairs(), [4, 0, 0, 0], strict=True):  # only the first pair shares a sentence
        (chosen, rejected), (ref_chosen, ref_rejected), _ = row_terms(*twins, row)
        terms.append(
            -logsigmoid(BETA * ((chosen - ref_chosen)[start:].sum() - (rejected - ref_rejected)[start:].sum()))
        )
    assert_same_loss_and_gradient(loss, model, torch.stack(terms).mean(), twins[0])


@pytest.mark.parametrize(
    ("chosen", "rejected", "start"),
    [("A. B. Cx", "A. B. Cy", 5), ("A 3.5 x", "A 3.5 y", 0), ("A. B", "A. B", 0), ("A!$", "A! B$", 2), ("Ax", "Ay", 0)],
)
def test_where_the_first_differing_sentence_starts(chosen, rejected, start):
    assert (
        first_differing_sentence(list(chosen.encode()), list(rejected.encode()), lambda ids: bytes(ids).decode())
        == start
    )


def tower_tokens(model, processor, image):
    pixels = processor.image_processor(image, return_tensors="pt")["pixel_values"]
    return model.model.vision_tower(pixels, output_hidden_states=True).hidden_states[-2][0, 1:]


def distance(model, tokens, anchor, source="both"):
    project = model.model.multi_modal_projector
    pairs = {"tokens": (tokens, anchor.detach()), "received": (project(tokens), project(anchor).detach())}
    return sum((a - b).square().sum() / b.square().sum() for name, (a, b) in pairs.items() if source in (name, "both"))


@pytest.mark.parametrize("source", ["both", "received", "tokens"])
def test_token_weighting_and_the_feature_term(saved, tmp_path, source):
    settings = {"lm_token_weighting": True, "feature_weight": 3.0, "loss_weights": [0.0], "feature_source": source}
    loss, _, (twin, reference, processor), model = one_batch(saved, tmp_path, given_pairs(), **settings)

    terms = []
    for row in given_pairs():
        log_probs, anchor = (
            row_terms(twin, reference, processor, row)[2],
            tower_tokens(reference, processor, row["image"]).detach(),
        )
        moved = sum(
            distance(twin, tower_tokens(twin, processor, row[name]), anchor, source)
            for name in ("image", "adversarial_image")
        )
        terms.append(-(log_probs.detach().exp() * log_probs).sum() + 3.0 * moved)
    assert_same_loss_and_gradient(loss, model, torch.stack(terms).mean(), twin)


@pytest.mark.parametrize("loss_type", ["sigmoid", "kto", "simpo"])
@pytest.mark.parametrize("mask_ties", [True, False])
def test_ties_give_no_preference_gradient(saved, tmp_path, loss_type, mask_ties):
    settings = {"lm_weight": 0, "feature_weight": 0, "loss_type": loss_type, "mask_ties": mask_ties}
    trainer = trainer_for(saved("llava"), tmp_path, given_pairs(CHOSEN), **settings, **PLAIN_SGD)
    before = weights(trainer.model)
    trainer.train()
    assert bool(changed(before, weights(trainer.model))) != mask_ties
    assert logged(trainer, "attack/changed") == [0, 0]


@pytest.mark.parametrize("chosen_from", ["reference", "policy"])
@pytest.mark.parametrize(("attack_objective", "every"), [("mixed", 4), ("features", 4), ("mixed", 0)])
def test_only_pairs_add_terms_on_the_clean_picture(saved, tmp_path, chosen_from, attack_objective, every):
    (model, processor), (twin, _), (reference, _) = (stock(saved("llava", tower_seed=seed)) for seed in (1, 1, 0))
    settings = {"chosen_from": chosen_from, "attack_objective": attack_objective, "feature_weight": 3.0}
    extra = {"ref_model": reference, "processing_class": processor}
    trainer = trainer_for(model, tmp_path, extra=extra, mask_ties=False, pair_every=every, **settings)
    rows = list(given_pairs().remove_columns(["chosen", "rejected"]))
    rows[2]["rejected"] = "a dog"  # the first row pairs by its place, and this one because it brings an answer
    loss = trainer.compute_loss(model, read_rows(rows, None))

    def answer(speaker, image):
        vlm = wrap(speaker, processor)
        return vlm.generate(vlm.view([to_picture(image)], [PROMPT]), 4)[0]

    terms = []
    for place, row in enumerate(rows):
        chosen = answer(twin if chosen_from == "policy" else reference, row["image"])
        row = {"chosen": chosen, "rejected": answer(twin, row["adversarial_image"]), **row}
        preference, adversarial = eq_4_and_5(twin, reference, processor, [row])
        anchor = tower_tokens(reference, processor, row["image"]).detach()
        drift, moved = (
            distance(twin, tower_tokens(twin, processor, row[name]), anchor) for name in ("image", "adversarial_image")
        )
        terms.append(adversarial + 3 * moved + (preference + 3 * drift) * (place == 2 or (place == 0 and every > 0)))
    assert_same_loss_and_gradient(loss, model, torch.stack(terms).mean(), twin)


def test_the_default_attack_is_one_step_up_the_mixed_loss(saved):
    (model, processor), (reference, _) = stock(saved("llava", tower_seed=1)), stock(saved("llava"))
    image = tiny.images(2)[1]  # of the model's own size, so that preprocessing only rescales it
    rows = [{"image": image, "chosen": "a red cat"}]
    start, attacked = (
        DataCollatorForAdPO(model, processor, reference, prompt=PROMPT, **step)(rows)["adversarial_images"][0]
        for step in ({"attack_step_size": 1e-9}, {})
    )
    inputs = processor(text=f"<s>USER : <image> {PROMPT} ASSISTANT : a red cat</s>", images=start, return_tensors="pt")
    pixels, anchor = inputs["pixel_values"].requires_grad_(), tower_tokens(reference, processor, image)
    moved = model.model.vision_tower(pixels, output_hidden_states=True).hidden_states[-2][0, 1:]
    surprise = cross_entropy(model(**inputs).logits[0, -5:-1], inputs["input_ids"][0, -4:], reduction="sum")
    (gradient,) = torch.autograd.grad(distance(model, moved, anchor) + 0.1 * surprise, pixels)
    expected = (to_picture(image) + 4 * gradient[0].sign()).clamp(0, 255)
    assert (to_picture(attacked) == expected).float().mean() > 0.999
