import random

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from trl_adpo.evaluation.samples import Sample
from trl_adpo.evaluation.tasks import TASKS, Answer
from trl_adpo.evaluation.tasks.yes_no import read_yes_or_no
from trl_adpo.models.chat import Chat


def fitted(name, *references, **fields):
    samples = [Sample(str(index), None, tuple(texts), **fields) for index, texts in enumerate(references)]
    task = TASKS[name]()
    task.fit(samples)
    return task, samples


@pytest.mark.parametrize(
    ("expected", "answers"),
    [
        ("yes", ["YES", "yes!", "**Yes**", "Yes, but it is not red.", "Yes. No.", "Let me see. Yes.", "Yes there is"]),
        (
            "no",
            [
                "NO",
                "No!",
                "no\n",
                "No, never.",
                "There is not.",
                "There is no cat.",
                "It isn\u2019t there",
                "Answer: no",
            ],
        ),
        (
            None,
            [
                "",
                "A notebook",
                "eyes",
                "maybe",
                "I am not sure.",
                "I don't know",
                "Yes or no?",
                "A cat. It is not red.",
            ],
        ),
    ],
)
def test_yes_and_no_are_read_in_any_case_and_neither_is_wrong(expected, answers):
    task, samples = fitted("pope", ["yes"], ["no"])
    for answer in answers:
        assert read_yes_or_no(answer) == expected, answer
        assert [task.score(answer, sample) for sample in samples] == [
            100 * (expected == "yes"),
            100 * (expected == "no"),
        ]


LABELS = [
    "cat",
    "shark",
    "tiger_shark",
    "bus",
    "tench, Tinca tinca",
    "mouse",
    "butterfly",
    "wolves",
    "glass",
    "glasses",
]
LABELS += ["crane, bird", "crane, hoist", "猫", "熊猫", "แมว", "イヌ"]


@pytest.mark.parametrize(
    ("answer", "label", "score"),
    [
        ("A Tiger shark.", "tiger_shark", 100),
        ("a tiger shark", "shark", 0),
        ("cattle", "cat", 0),
        ("a cat on a bus", "cat", 0),
        ("two buses", "bus", 100),
        ("a tench", "tench, Tinca tinca", 100),
        ("Tinca tinca, the tench", "tench, Tinca tinca", 100),
        ("three mice", "mouse", 100),
        ("Butterflies", "butterfly", 100),
        ("a wolf", "wolves", 100),
        ("glasses", "glasses", 100),
        ("glasses", "glass", 0),
        ("a crane", "crane, hoist", 100),
        ("a crane, which is a bird", "crane, hoist", 0),
        ("这是一只猫。", "猫", 100),
        ("这是一只熊猫。", "猫", 0),
        ("นี่คือแมวสีดำ", "แมว", 100),
        ("これはイヌです", "イヌ", 100),
    ],
)
def test_class_names(answer, label, score):
    task, samples = fitted("classes", *([each] for each in LABELS))
    assert task.score(answer, samples[LABELS.index(label)]) == score


@pytest.mark.parametrize(
    ("letters", "answers"),
    [
        (
            "B",
            [
                "B",
                "b",
                "(B)",
                "B. a dog",
                "**B**",
                "The answer is b.",
                "Answer: B",
                "I choose B",
                "A dog",
                "Option B fits",
            ],
        ),
        ("A", ["A", "a.", "A) cat", "It is A.", "Option A is right", "a cat, I think", "Cat"]),
        ("D", ["Vitamin C"]),
        ("", ["", "E", "A bird", "B or C", "a cat or a dog"]),
    ],
)
def test_multiple_choice(letters, answers):
    task, samples = fitted("choices", *"ABCD", question="What?", choices=("cat", "dog", "fish", "vitamin C"))
    for answer in answers:
        assert "".join(sample.references[0] for sample in samples if task.score(answer, sample)) == letters, answer
    assert task.prompt_for(samples[0]).startswith("What?\nA. cat\nB. dog\nC. fish\nD. vitamin C\nAnswer with")


@pytest.mark.parametrize("captions", [["一只黑猫坐在垫子上。", "两条狗在草地上跑。"], ["แมวดำนั่งบนเสื่อ", "สุนัขวิ่งในสวน"]])
def test_captions_without_spaces_are_scored(captions):
    task, (sample, _) = fitted("captions", *([caption] for caption in captions))
    exact, partial, other = (task.score(text, sample) for text in (captions[0], captions[0][:6], captions[1]))
    assert exact == pytest.approx(1000)
    assert exact > partial > 100 > other


@pytest.mark.parametrize(
    "wording", ["a photo of a {1}", "on {0} ground there is a {1}", "The image shows a big {0} {1}."]
)
@pytest.mark.parametrize("photos", [1, 2, 40])
def test_agreement_is_near_zero_when_the_shape_changes(wording, photos):
    chance = random.Random(photos)
    facts = [(chance.choice(["red", "blue"]), ["circle", "square", "cross"][index % 3]) for index in range(photos)]
    task, samples = fitted("photos", *([wording.format(*each)] for each in facts))
    for sample, (colour, shape) in zip(samples, facts, strict=True):
        assert task.score(wording.format(colour, shape), sample) == 100
        assert task.score(wording.format(colour, "triangle"), sample) < 5


@pytest.mark.parametrize(
    ("reference", "answer", "same"),
    [
        ("a photo of a circle", "Circle.", True),
        ("a photo of a circle", "this drawing clearly shows some round circles", True),
        ("The image depicts two dogs running on grass.", "On the grass, 2 dogs run.", True),
        ("A big gray cat is sitting on a sofa.", "There is a large grey cat that sits on the couch.", True),
        ("Yes, there is a cat.", "yes there is a cat", True),
        ("这是一只猫", "这是一只猫。", True),
        ("a photo of a circle", "this is no circle", False),
        ("The image contains a dog wearing a red bandana.", "The image contains a cat wearing a red bandana.", False),
        ("There are two dogs.", "There are three dogs.", False),
        ("Yes", "No", False),
        ("a photo of a circle", "", False),
        ("这是一只猫", "这是一只狗", False),
    ],
)
def test_agreement_follows_meaning_and_not_wording(reference, answer, same):
    task, (sample, *_) = fitted("photos", [reference], ["a photo of a tree"], ["The image contains a red bus."])
    assert task.score(answer, sample) == pytest.approx(100 * same, abs=5)


@pytest.fixture(scope="module")
def chat():
    """Byte-level tokens, as real models have: case and a leading space each give another token."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    text = (
        "It is a car pet Car , the The tiger Tiger shark Shark cat Cat dog Dog yes Yes no No not two 2 three red on ."
    )
    trainer = trainers.BpeTrainer(special_tokens=["</s>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    backend.train_from_iterator([text, *text.split()], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    return Chat(type("Processor", (), {"tokenizer": tokenizer, "chat_template": None}), [0], [])


def forks(chat, task, sample, text, rank=0, likely=()):
    """For the objective of this rank: each attacked token with its right tokens and its rivals, as text."""
    ids = chat.answer_ids("", text)
    logits = torch.zeros(len(ids), len(chat.tokenizer))
    for place, word in enumerate(likely):
        logits[:, chat.tokenizer(word)["input_ids"]] = 9.0 - place
    answer = Answer(text, ids, 0, logits, task.score(text, sample))
    loss = list(task.objectives(chat, sample, answer))[rank](answer)
    spell = chat.tokenizer.decode
    return [
        (
            spell([ids[fork.position]]),
            {spell([each]) for each in fork.right},
            {spell([each]) for each in fork.rivals or ()},
        )
        for fork in loss.forks
    ]


def test_a_class_is_attacked_where_it_is_decided(chat):
    task, (shark, _, _, car) = fitted("classes", ["tiger shark"], ["tiger cat"], ["dog"], ["car"])
    first, second = forks(chat, task, shark, "It is a tiger shark on red.")
    assert (first[0], second[0]) == (" tiger", " shark")
    assert {" tiger", " Tiger"} <= first[1]
    assert {" dog", " Dog", " car"} <= first[2]
    assert " cat" in second[2]
    assert [fork[0] for fork in forks(chat, task, car, "the carpet , a Car")] == [" Car"]
    # The likeliest wrong class comes first, though another spelling of the right one is likelier still.
    ((_, _, rivals),) = forks(chat, task, car, "a car", rank=1, likely=[" Car", " dog", " tiger"])
    assert (" dog" in rivals, " tiger" in rivals) == (True, False)


def test_case_articles_and_number_words_are_no_rivals_in_vqa(chat):
    task, (sample,) = fitted("vqa", ["2"] * 10)
    (token, right, rivals), (end, ends, _) = forks(chat, task, sample, "two", likely=["The", "2", "three", "."])
    assert (token, end, "three" in rivals) == ("two", "</s>", True)
    assert {"The", "2"} <= right
    assert "." in ends


def test_a_caption_is_attacked_at_the_words_that_score(chat):
    task, (sample, _) = fitted("captions", ["a red cat on the car"], ["a dog on the car"])
    aimed = forks(chat, task, sample, "It is a red Cat on the car.")
    assert [token for token, _, _ in aimed] == [" red", " Cat"]
    assert all({" cat", " Cat", " red"} <= right for _, right, _ in aimed)
