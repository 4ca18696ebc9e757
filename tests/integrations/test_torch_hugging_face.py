"""Hugging Face's models under our Trainer, and our guard under theirs."""

import copy
import math

import pytest

transformers = pytest.importorskip("transformers")

import torch  # noqa: E402
from debug import planted  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402

import gradwood as gw  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES))


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, intermediate_size=8))


def t5():
    config = transformers.T5Config(**SIZES, d_kv=4, d_ff=8, num_decoder_layers=1)
    config.decoder_start_token_id = 0
    return transformers.T5ForConditionalGeneration(config)


def without_dropout(build):
    torch.manual_seed(0)
    model = build().eval()
    model.train = lambda mode=True: model
    return model


def sentences():
    tokens = torch.randint(1, 20, (4, 7), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(7) < torch.tensor([[2], [7], [3], [5]])
    columns = {"input_ids": tokens, "attention_mask": mask.long()}
    columns["labels"] = tokens.masked_fill(~mask, -100)
    return [{key: column[row] for key, column in columns.items()} for row in range(4)]


@pytest.mark.parametrize("build", [gpt2, bert, t5])
def test_accumulation_by_tokens_equals_one_large_batch(build):
    model, expected = without_dropout(build), without_dropout(build)
    config = gw.TrainConfig(gradient_accumulation_steps=4)
    result = gw.Trainer(model, gw.optim.SGD(model, lr=1), config).train(1, DataLoader(sentences()))

    loss = expected(**next(iter(DataLoader(sentences(), 4)))).loss
    loss.backward()
    torch.optim.SGD(expected.parameters(), 1).step()
    assert result.final_loss == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-4, rtol=1e-4)


def test_perplexity_agrees_with_the_models_own_loss():
    text = pytest.importorskip("torchmetrics.text")
    model, batches = gpt2(), DataLoader(sentences(), 3)
    trainer = gw.Trainer(model, torch.optim.AdamW(model.parameters()))
    trainer.add_metric("perplexity", text.Perplexity(ignore_index=-100))
    scores = trainer.evaluate(batches, metrics=True)
    assert scores["perplexity"] == pytest.approx(math.exp(scores["val_loss"]), rel=1e-5)
    assert trainer.predict(next(iter(batches))).logits.shape == (3, 7, 20)


def train(model, rows, folder, **options):
    pytest.importorskip("accelerate")
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        **options,
    )
    callback = gw.debug.HuggingFaceGuard(folder)
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[callback]).train()
    return callback.guard


@pytest.mark.parametrize("options", [{}, {"gradient_accumulation_steps": 7, "bf16": True}])
def test_a_nan_at_step_300_is_saved_replayed_and_blamed(options, tmp_path):
    model, fresh = planted.Planted(), planted.Planted().eval()
    with pytest.raises(gw.debug.NonFiniteError) as caught:
        train(model, planted.rows(), tmp_path, **options)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    planted.check(caught.value, lambda batch: fresh(**batch))


def test_a_nan_within_transformers_is_blamed_on_its_line_there(tmp_path):
    model, fresh, rows = gpt2(), gpt2(), sentences() * 4
    rows[9] = rows[9] | {"input_ids": torch.zeros(7, dtype=torch.long)}
    model.lm_head.weight = copy.deepcopy(model.lm_head.weight)
    fresh.lm_head.weight = copy.deepcopy(fresh.lm_head.weight)
    model.transformer.wte.weight.data[0] = 3e38 * (-1) ** torch.arange(8)
    with pytest.raises(gw.debug.NonFiniteError) as caught:
        train(model, rows, tmp_path)
    blame, again = caught.value.blame, gw.debug.replay(caught.value.path, lambda b: fresh(**b))
    assert (blame.filename, blame.iteration, blame.examples) == (__file__, 2, (1,))
    assert blame.library_filename.endswith("modeling_gpt2.py")
    assert (again.library_lineno, again.module) == (blame.library_lineno, blame.module)


def test_a_healthy_run_raises_no_alarm(tmp_path):
    health = train(gpt2(), sentences() * 3, tmp_path, max_grad_norm=1e-3).health
    assert (health.updates, health.clipped, health.unmoved) == (3, 3, [])
