"""What the lossy codes do to real models, beside rounding to fp8 and to NVFP4. It needs no GPU.

    python benches/kv_quality.py [MODEL ...]

A prefix's bf16 keys and values are parked in a pool and loaded again, and the model goes on from them. It computes in
float32, so that the parking is all that differs. The text is from The Python Language Reference, by the Python Software
Foundation, which comes with Python. Its wording follows Python's version, so the report names that.
"""

import platform
import random
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import transformers
from report import Tables

from longshore import kv

MODELS = ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M", "openai-community/gpt2")
TOPICS = ("execmodel", "comparisons", "assignment", "calls")
PREFIX_TOKENS, SCORED_TOKENS, PAGE_TOKENS, TRIPS = 768, 256, 16, 10
# Small models confuse facts that are worded alike, even from an untouched prefix.
QUESTIONS = (
    "The ship to Lisbon is named",
    "Alice calls her old bicycle",
    "The password of Doctor Brown is",
    "This year's race was won by a horse called",
    "To open the castle gate, say the words",
    "The museum's oldest painting has the title",
    "The night train to Vienna is known as",
    "The label on the red tractor reads",
    "Our team's secret project goes by",
    "Grandmother's favorite tea comes from a shop called",
    "The spy signed every letter",
    "The band that played at the wedding was",
)
NAMES = """Falcon Maple Tiger Silver Ocean Thunder Violet Copper Eagle Winter Marble Lemon Dragon Velvet Arrow Coral
Shadow Honey Iron Raven Crystal Desert Pepper Moon"""

KL, TARGETS, RECALL, ERROR = TITLES = (
    "KL divergence from the untouched prefix's predictions, in thousandths",
    "The same, over that of a rounding",
    "Planted facts recalled, in percent (the right answer's mean probability)",
    f"A head's mean error in percent, after 1 / {TRIPS} round trips",
)
YARDSTICKS = {"lossy8": "fp8", "lossy5": "fp8", "lossy4": "NVFP4"}

# Takes a cache of (layer, K/V, token, head, channel), and gives what comes back of it.
Parking = Callable[[torch.Tensor], torch.Tensor]


def to_fp8(values: torch.Tensor) -> torch.Tensor:
    """With a scale of 1, the engines' default."""
    return values.clamp(-448, 448).to(torch.float8_e4m3fn)


def to_nvfp4(cache: torch.Tensor) -> torch.Tensor:
    """E2M1 values, an fp8 scale for each 16, and a float32 scale for a layer's keys and for its values."""
    blocks = cache.float().reshape(2 * len(cache), -1, 16)
    needed = blocks.abs().amax(2, keepdim=True) / 6
    outer = needed.amax(1, keepdim=True) / 448
    scales = to_fp8(needed / outer).float() * outer
    scaled = (blocks / scales).nan_to_num(0).clamp(-6, 6)
    # E2M1 has halves up to 2, ones up to 4, and then 6.
    steps = scaled.abs().clamp(min=1).log2().floor().exp2() / 2
    return ((scaled / steps).round() * steps * scales).view(cache.shape).bfloat16()


def through_pool(cache: torch.Tensor, codec: str) -> torch.Tensor:
    cache, tokens = cache.clone(), range(cache.shape[2])
    with kv.HostPool([tuple(layer) for layer in cache], len(tokens), PAGE_TOKENS, codec=codec) as pool:
        pool.save(tokens, tokens).synchronize()
        cache.view(torch.uint8).zero_()
        pool.load(tokens, tokens).synchronize()
    return cache


PARKINGS: dict[str, Parking] = {
    "fp8": lambda cache: to_fp8(cache).bfloat16(),
    "NVFP4": to_nvfp4,
    **{codec: lambda cache, codec=codec: through_pool(cache, codec) for codec in ("lossy8", "lossy5", "lossy4")},
    **{
        f"fp8, then {codec}": lambda cache, codec=codec: through_pool(to_fp8(cache), codec).bfloat16()
        for codec in ("lossy5", "lossy4")
    },
}


class Fact(NamedTuple):
    question: list[int]
    answer: list[int]


class Reader:
    """A model that goes on from a cache that it is given."""

    def __init__(self, name: str) -> None:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def tokens(self, text: str) -> list[int]:
        return self._tokenizer(text, verbose=False).input_ids

    def cache_of(self, prefix: list[int]) -> torch.Tensor:
        layers = self._model.base_model(torch.tensor([prefix]), use_cache=True).past_key_values.layers
        by_head = torch.stack([torch.cat([layer.keys, layer.values]) for layer in layers])
        return by_head.transpose(2, 3).contiguous().bfloat16()

    def logprobs(self, cache: torch.Tensor, sequels: list[list[int]]) -> tuple[torch.Tensor, ...]:
        """Of what follows each token of each sequel. They share one pass, and none sees another."""
        past, lengths = transformers.DynamicCache(), [len(sequel) for sequel in sequels]
        for n, (keys, values) in enumerate(cache.float().transpose(2, 3)):
            past.update(keys[None], values[None], n)
        own = torch.block_diag(*(torch.ones(length, length).tril() for length in lengths))
        seen = torch.cat([torch.ones(len(own), cache.shape[2]), own], dim=1)
        logits = self._model(
            torch.tensor([[token for sequel in sequels for token in sequel]]),
            past_key_values=past,
            attention_mask=seen.log()[None, None],
            position_ids=seen.sum(1).long()[None] - 1,
        ).logits
        return logits[0].log_softmax(-1).split(lengths)


def prose(topic: str) -> str:
    return " ".join(topics[topic].split())


def with_facts(reader: Reader, topic: str) -> tuple[list[int], list[Fact]]:
    """A prefix with a line for each question, spread through the text. An answer is two names, drawn at random."""
    chance, names = random.Random(topic), NAMES.split()
    chance.shuffle(names)
    sentences, prefix, facts = iter(prose(topic).split(". ")), [], []
    for n, question in enumerate(chance.sample(QUESTIONS, len(QUESTIONS))):
        facts.append(Fact(reader.tokens(f"\n{question}"), reader.tokens(f" {names.pop()} {names.pop()}")))
        prefix += facts[-1].question + facts[-1].answer + reader.tokens(".\n")
        while len(prefix) < (n + 1) * PREFIX_TOKENS // len(QUESTIONS):
            prefix += reader.tokens(f" {next(sentences)}.")
    return prefix, facts


def recall(reader: Reader, cache: torch.Tensor, facts: list[Fact]) -> Iterator[tuple[bool, float]]:
    """For each fact, whether greedy decoding gives all of its answer, and that answer's probability."""
    predictions = reader.logprobs(cache, [fact.question + fact.answer[:-1] for fact in facts])
    for (_, answer), logprobs in zip(facts, predictions, strict=True):
        logprobs = logprobs[-len(answer) :]
        yield logprobs.argmax(1).tolist() == answer, logprobs[range(len(answer)), answer].sum().exp().item()


def errors(cache: torch.Tensor, park: Parking) -> Iterator[float]:
    """After each further round trip."""
    original = cache.float()
    for _ in range(TRIPS):
        cache = park(cache)
        yield ((cache - original).norm(dim=-1) / original.norm(dim=-1)).mean().item()


def measure_predictions(reader: Reader, column: str, tables: Tables) -> None:
    divergences = defaultdict(list)
    for topic in TOPICS:
        tokens = reader.tokens(prose(topic))
        cache, sequel = reader.cache_of(tokens[:PREFIX_TOKENS]), tokens[PREFIX_TOKENS:][:SCORED_TOKENS]
        (untouched,) = reader.logprobs(cache, [sequel])
        for name, park in PARKINGS.items():
            (parked,) = reader.logprobs(park(cache), [sequel])
            divergences[name] += (untouched.exp() * (untouched - parked)).sum(1).tolist()
    means = {name: statistics.fmean(values) for name, values in divergences.items()}
    for name, mean in means.items():
        tables[KL][name][column] = f"{1e3 * mean:.2f}"
    for codec, rounding in YARDSTICKS.items():
        tables[TARGETS][f"{codec} over {rounding}"][column] = f"{means[codec] / means[rounding]:.2f}"


def measure_recall(reader: Reader, column: str, tables: Tables) -> None:
    outcomes = defaultdict(list)
    for topic in TOPICS:
        prefix, facts = with_facts(reader, topic)
        cache = reader.cache_of(prefix)
        for name, park in {"untouched": torch.clone, **PARKINGS}.items():
            outcomes[name] += recall(reader, park(cache), facts)
    for name, pairs in outcomes.items():
        share, probability = map(statistics.fmean, zip(*pairs, strict=True))
        tables[RECALL][name][column] = f"{100 * share:.0f} ({probability:.3f})"


def measure_errors(reader: Reader, column: str, tables: Tables) -> None:
    cache = reader.cache_of(reader.tokens(prose(TOPICS[0]))[:SCORED_TOKENS])
    for name, park in PARKINGS.items():
        first, *_, last = errors(cache, park)
        tables[ERROR][name][column] = f"{100 * first:.2f} / {100 * last:.2f}"


@torch.no_grad()
def main(*models: str) -> None:
    tables = Tables(*TITLES)
    print(f"Python {platform.python_version()}, torch {torch.__version__}, transformers {transformers.__version__}.")
    for name in models or MODELS:
        reader = Reader(name)
        for measure in (measure_predictions, measure_recall, measure_errors):
            measure(reader, name.rpartition("/")[2], tables)
    print(tables)


if __name__ == "__main__":
    main(*sys.argv[1:])
