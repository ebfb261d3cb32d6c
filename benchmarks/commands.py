"""Each command's time through the command line, beside an earlier version's and beside the bare model's.

    git worktree add released d86a065
    python benchmarks/commands.py --released released --photos photos/ --output_dir timings

`--photos` holds 160 or more. The small input is 16 of them under the pocket model, and the large one is 160. For
`transplant` and `export`, the large input is SmolVLM-256M, which has ten times the pocket model's weights. The bare
cost is that of a script that loads the model with stock transformers and makes as many passes, or that copies as many
tensors. Times are the processes' own CPU seconds, imports included.
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

SMOL = "HuggingFaceTB/SmolVLM-256M-Instruct"
STEPS, SIZES = 10, {"small": 16, "large": 160}
PASSES = """
import sys, torch, transformers
name, photos, passes, batch = sys.argv[1], *map(int, sys.argv[2:])
model = transformers.AutoModelForImageTextToText.from_pretrained(name).requires_grad_(False)
ids = torch.tensor([[1, *[model.config.image_token_id] * 16, *[5] * 16]])
for start in range(0, photos, batch):
    for _ in range(passes):
        pixels = torch.zeros(min(batch, photos - start), 3, 56, 56, requires_grad=True)
        model(input_ids=ids.expand(len(pixels), -1), pixel_values=pixels).logits.sum().backward()
"""
COPY = "import sys, safetensors.torch as st; st.save_file(st.load_file(sys.argv[1]), sys.argv[2])"


def seconds(words, code=None):
    environment = os.environ | {"PYTHONPATH": str(code or Path(__file__).parents[1]), "HF_HUB_DISABLE_TELEMETRY": "1"}
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run([sys.executable, "-P", *map(str, words)], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr[-2000:])
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def prepare(options):
    """The photos, the pocket model, and a tower of each model that has been through one step."""
    folder = options.output_dir
    files = sorted(path for path in options.photos.iterdir() if path.is_file())
    for size, count in SIZES.items():
        (folder / size).mkdir(parents=True, exist_ok=True)
        for path in files[:count]:
            shutil.copy(path, folder / size)
    one_step = "-m trl_adpo train --max_steps 1 --per_device_train_batch_size 1 --check_photos 0 --output_dir"
    for size, words in (("small", []), ("large", ["--model", SMOL, "--dataset_name", folder / "small"])):
        if not (folder / f"{size}-trained" / "config.json").is_file():
            seconds([*one_step.split(), folder / f"{size}-trained", *words])


def jobs(folder):
    """Each job's command, the flags that keep today's work equal to the earlier version's, and its bare script."""
    pocket, attack = folder / "small-trained" / "original", f"--attack output --steps {STEPS} --epsilon 4/255"
    for size, count in SIZES.items():
        asked, photos = f"--max_completion_length 8 --model {pocket}", folder / size
        train = f"train {asked.replace('--model', '--model_name_or_path')} --dataset_name {photos} --num_train_epochs 1"
        # A row of the default recipe costs 7 forward passes, and a pass here is 2.
        yield "train", size, train, "--check_photos 0", [PASSES, pocket, count, 4, 8]
        yield "attack", size, f"attack {asked} --images {photos} {attack}", "", [PASSES, pocket, count, STEPS + 1, 32]
        evaluate = f"evaluate {asked} --data {photos} {attack}"
        yield "evaluate", size, evaluate, "", [PASSES, pocket, count, STEPS + 2, 32]
        trained, model = folder / f"{size}-trained", pocket if size == "small" else SMOL
        for words, file in ((f"transplant --model {model}", "model"), ("export", "tower/tower")):
            bare = [COPY, trained / f"{file}.safetensors", folder / "copy.safetensors"]
            yield words.split()[0], size, f"{words} --encoder {trained}", "", bare
    yield "demo", "", "demo", "", None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--released", type=Path, required=True, help="A checkout of the earlier version.")
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--commands", nargs="+", help="By default all.")
    options = parser.parse_args()
    prepare(options)
    output = options.output_dir / "output"
    print(f"{'':<18}{'released':>10}{'now':>10}{'share':>10}{'bare':>10}")
    for command, size, words, equal, bare in jobs(options.output_dir):
        if options.commands and command not in options.commands:
            continue
        times = []
        for code, more in ((options.released, ""), (None, equal)):
            shutil.rmtree(output, ignore_errors=True)
            times.append(seconds(["-m", "trl_adpo", *f"{words} {more} --output_dir {output}".split()], code))
        cells = f"{times[0]:>10.1f}{times[1]:>10.1f}{times[1] / times[0]:>10.0%}"
        print(f"{command + ' ' + size:<18}{cells}" + (f"{seconds(['-c', *bare]):>10.1f}" if bare else ""), flush=True)


if __name__ == "__main__":
    main()
