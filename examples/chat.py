"""A chat of several turns in which the model computes only what is new, thanks to a PrefixCache.

    pip install torch transformers
    python examples/chat.py [--model NAME]

It prints each turn's time to the first token beside that of recomputing the chat, and checks that every logit equals
that of an unbroken run, which keeps one cache throughout.
"""

import argparse
import sys
import time

import torch
import transformers

from longshore.integrations.transformers import PrefixCache

SHIPS = ["Albatross", "Borealis", "Calypso", "Dauntless", "Endeavour", "Fortuna", "Gannet", "Halcyon"]
CARGOES = ["coffee", "timber", "grain", "steel", "cotton", "salt", "bananas", "paper"]
SYSTEM = "You are a harbour's clerk. Answer briefly from today's list.\n" + "\n".join(
    f"The {ship} lies at berth {n + 1} and carries {cargo}. She came in at {n + 4}:00 and sails at {n + 14}:30. "
    f"A gang of {2 * n + 6} workers is unloading her {150 * n + 400} tonnes."
    for n, (ship, cargo) in enumerate(zip(SHIPS, CARGOES, strict=True))
)
QUESTIONS = ["What does the Calypso carry?", "At which berth does the Gannet lie?", "When does the Albatross sail?"]
GREEDY = {"max_new_tokens": 16, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


class Stopwatch(transformers.generation.BaseStreamer):
    """`generate` hands it the prompt, and then each new token."""

    def __init__(self) -> None:
        self._start, self._times = time.perf_counter(), []

    def put(self, tokens: torch.Tensor) -> None:
        self._times.append(time.perf_counter() - self._start)

    def end(self) -> None:
        self.first_token_ms = 1e3 * self._times[1]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()

    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    prefixes = PrefixCache(model, 256 << 20)
    messages, unbroken = [{"role": "system", "content": SYSTEM}], transformers.DynamicCache(config=model.config)

    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(device)
        prompt = inputs.input_ids
        model.generate(**inputs, max_new_tokens=1, streamer=(recomputed := Stopwatch()))

        cached = Stopwatch()
        cache = prefixes.load(prompt)
        hit = cache.get_seq_length()
        output = model.generate(**inputs, cache=cache, streamer=cached, **GREEDY)
        prefixes.store(output.sequences, cache)

        answer = tokenizer.decode(output.sequences[0, prompt.shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
        print(f"> {question}\n{answer}")
        print(
            f"  [{hit} of {prompt.shape[1]} tokens were held. First token in {cached.first_token_ms:.0f} ms; "
            f"recomputing takes {recomputed.first_token_ms:.0f} ms.]"
        )

        unbroken.crop(hit - unbroken.get_seq_length())  # The last answer's text may give other tokens than it came as.
        expected = model.generate(**inputs, cache=unbroken, **GREEDY)
        if not torch.equal(torch.cat(output.logits), torch.cat(expected.logits)):
            sys.exit("The logits differ from those of an unbroken run.")

    print(f"{prefixes.stats}\nAll logits on {device} equal those of an unbroken run.")


if __name__ == "__main__":
    main()
