"""Fine-tune distilgpt2 for a few accumulated steps, kill it halfway, and resume to the same bits.

    pip install transformers
    python examples/finetune_distilgpt2.py

It runs itself three times: unbroken, killed with SIGKILL, and resumed. The model is Hugging
Face's distilbert/distilgpt2 (Apache-2.0), a download of 350 MB.
"""

import argparse
import hashlib
import os
import signal
import subprocess
import sys
import tempfile

MODEL = "distilbert/distilgpt2"
SENTENCES = [
    "A tree asks one question at a time.",
    "Each new tree mends the mistakes that the trees before it have left.",
    "A leaf holds a number.",
    "The gradient says which way is down, and the rate says how far to go.",
    "A checkpoint is written whole or not at all.",
    "Dropout silences a different part of the net at every step.",
    "Missing values learn which way to turn.",
    "Small batches add up to a large one when each is weighted by its tokens.",
    "Training stops when the held-out loss no longer falls.",
    "A net is a long chain of small sums.",
    "The last window of an epoch may be short.",
    "A resumed run takes the very steps that the unbroken run would have taken.",
]


def fine_tune(folder, kill_at, resume):
    from torch.utils.data import DataLoader
    from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

    import gradwood as gw

    class Kill(gw.loop.Callback):
        def on_step_end(self, context):
            if context.global_step == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(MODEL)

    collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    loader = DataLoader(tokenizer(SENTENCES)["input_ids"], 2, shuffle=True, collate_fn=collate)
    config = gw.TrainConfig(
        max_grad_norm=1.0, gradient_accumulation_steps=2, log_interval=1, seed=0
    )
    trainer = gw.Trainer(model, gw.optim.SGD(model.named_parameters(), lr=0.01), config)
    trainer.add_callback(gw.loop.Progress())
    if kill_at is not None:
        trainer.add_callback(gw.loop.Checkpoint(folder, every_steps=3, save_best=False))
        trainer.add_callback(Kill())
    trainer.train(1, loader, resume=folder if resume else None)
    digest = hashlib.sha256()
    for parameter in trainer.params:
        digest.update(parameter.detach().numpy())
    print(digest.hexdigest())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", help="run once, with this folder for checkpoints")
    parser.add_argument("--kill-at", type=int, help="the step after which to die")
    parser.add_argument("--resume", action="store_true")
    options = parser.parse_args()
    if options.folder:
        fine_tune(options.folder, options.kill_at, options.resume)
        return

    def run(title, expected_status, *arguments):
        print(f"== {title}", flush=True)
        command = [sys.executable, __file__, "--folder", folder, *arguments]
        child = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if child.returncode != expected_status:
            sys.exit(f"The run ended with status {child.returncode}.")
        return child.stdout.strip()

    with tempfile.TemporaryDirectory() as folder:
        unbroken = run("Unbroken", 0)
        run("Killed", -signal.SIGKILL, "--kill-at", "4")
        resumed = run("Resumed, from the middle of an accumulation window", 0, "--resume")
    print(f"SHA-256 of the weights\n  unbroken {unbroken}\n  resumed  {resumed}")
    if resumed != unbroken:
        sys.exit("They differ.")


if __name__ == "__main__":
    main()
