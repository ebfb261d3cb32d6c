"""VT-Attack's semantics term on a bare encoder: does each photo still find its own caption?

python benchmarks/semantics.py --data captions.jsonl
"""

import argparse

import torch

from trl_adpo import attack
from trl_adpo.evaluation.results.store import process_state
from trl_adpo.evaluation.samples import choose
from trl_adpo.evaluation.sampling import read_samples
from trl_adpo.images import to_picture
from trl_adpo.models import load_encoder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/siglip-base-patch16-224")
    parser.add_argument("--data", required=True)
    parser.add_argument("--limit", type=int, default=8)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    encoder, everything = load_encoder(options.model, process_state().device), read_samples(options.data)[1]
    samples = choose(everything, options.limit, seed=0)
    own = [everything.index(sample) for sample in samples]
    texts = encoder.embed_texts([sample.references[0] for sample in everything])
    clean, captions = [sample.picture() for sample in samples], [sample.references[0] for sample in samples]

    for name in ("clean", "noise", "vt-semantics"):
        pictures = clean
        if name != "clean":
            pictures = [
                to_picture(image) for image in attack(encoder, clean, name, "8/255", captions, steps=options.steps)
            ]
        cosines = torch.cosine_similarity(
            encoder.embed_states(encoder.tower_states(pictures)[1])[:, None], texts, dim=-1
        )
        found = sum(best == index for best, index in zip(cosines.argmax(1).tolist(), own, strict=True))
        mean = cosines[range(len(own)), own].mean()
        print(f"{name:<14} cosine {mean:+.3f}   own caption first of {len(texts)}: {found}/{len(own)}")


if __name__ == "__main__":
    main()
