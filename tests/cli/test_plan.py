"""`mpsfix plan`. How near it comes to measured peaks is in benchmarks/larger_models.py."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
import transformers as T

import hybrids
import mpsfix
import mpssim
from mpsfix import cli
from mpsfix.sizes import GIB
from support import command, tokens

QWEN3_8B = dict(vocab_size=151936, hidden_size=4096, intermediate_size=12288, num_hidden_layers=36)
QWEN3_8B |= dict(num_attention_heads=32, num_key_value_heads=8, head_dim=128, dtype="bfloat16")


@pytest.fixture
def plan(capsys):
    T.Qwen3Config(**QWEN3_8B).save_pretrained("qwen")

    def run(*words, status=0):
        capsys.readouterr()
        assert cli.main(["plan", *words]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out) if "--json" in words else printed.out

    return run


def test_only_the_qlora_of_an_8b_model_fits_16_gb(plan):
    found = plan("qwen", "--memory", " 16 gb", "--length", "2,048", "--json")
    assert (found["parameters"], found["budget"]) == (8_190_735_360, int(9.6 * GIB))
    assert [method for method, needs in found["methods"].items() if needs["fits"]] == ["qlora"]
    assert found["methods"]["full"]["optimizer_state"] == 4 * found["parameters"]
    rows = plan("qwen", "--memory", "16GB").splitlines()
    assert "9.6 GiB" in rows[1] and [row.split()[-1] for row in rows[4:7]] == ["no"] * 3


def test_barely_comes_with_a_setting_that_can_be_pasted(plan):
    assert "Set MPSFIX_MEMORY_LIMIT=9.6GB" in plan("qwen", "--memory", "16GB", "--length", "2048", "--dtype", "BF16")


def test_a_qloras_peak_counts_the_checkpoints_that_spare_memory_skips(plan):
    tight, roomy = (plan("qwen", "--memory", ram, "--length", "2048", "--json") for ram in ("16GB", "64GB"))
    assert tight["methods"]["qlora"]["peak"] == tight["methods"]["qlora"]["least"]
    needs, budget = roomy["methods"]["qlora"], roomy["budget"]
    assert needs["least"] + budget / 10 < needs["peak"] < needs["without_mpsfix"] + budget / 6


def test_a_larger_job_needs_more_and_a_smaller_mac_recomputes(plan):
    def lora(*words):
        return plan("qwen", "--json", *words)["methods"]["lora"]

    usual = lora("--memory", "128GB")
    for change in (("--batch", "2"), ("--length", "2048"), ("--rank", "64"), ("--dtype", "Float32")):
        assert lora("--memory", "128GB", *change)["least"] > usual["least"]
    assert usual["least"] == lora("--memory", "24GB")["peak"] < usual["peak"]


@pytest.mark.simulated
def test_the_default_budget_is_this_devices_or_the_limit(plan, monkeypatch):
    assert "Memory budget: 19.2 GiB (the simulated device)" in plan("qwen")
    monkeypatch.setenv("MPSFIX_MEMORY_LIMIT", "8GB")
    assert plan("qwen", "--json")["budget"] == 8 * GIB


@pytest.mark.parametrize("family", ["GPT2", "Bert", "T5", "Mixtral", "Gemma3", "Gemma4", "Qwen3_5Text"])
def test_other_families(plan, family):
    getattr(T, f"{family}Config")().save_pretrained("other")
    needs = plan("other", "--json")["methods"]
    assert needs["full"]["least"] > needs["lora"]["least"] > needs["lora"]["weights"]
    assert needs["lora"]["without_mpsfix"] > needs["lora"]["least"]


@pytest.mark.simulated
@pytest.mark.parametrize(("name", "attention"), [("qwen3.5", "sdpa"), ("granite", "sdpa"), ("lfm2", "eager")])
def test_it_is_near_a_real_steps_peak(plan, name, attention):
    def run():
        model = hybrids.build(name, hidden_size=64, attn_implementation=attention, **sizes).to("mps").train()
        model.config.save_pretrained("tiny")
        ids, optimizer = tokens(2, 512).to("mps"), torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(2):
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return mpssim.stats().peak_live

    sizes = {"mamba_d_head": 32} if name == "granite" else {}
    mpsfix.disable()
    peak = run()
    planned = plan("tiny", "--batch", "2", "--length", "512", "--attention", attention, "--json")["methods"]["full"]
    assert planned["without_mpsfix"] == pytest.approx(peak, rel=0.15)


def test_it_reads_an_adapter_through_its_base_model(plan, capsys):
    Path("adapter").mkdir()
    config = Path("adapter/adapter_config.json")
    config.write_text(json.dumps({"base_model_name_or_path": "qwen", "r": 64}))
    assert plan("adapter", "--json") == plan("qwen", "--rank", "64", "--json")
    config.write_text(json.dumps({"base_model_name_or_path": "./gone"}))
    assert "adapter is an adapter for ./gone" in plan("adapter", status=2)
    config.write_text("[]")
    assert "does not name a base model" in plan("adapter", status=2)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"dtype": None}, "float32 is assumed"),
        ({"max_position_embeddings": 512}, "made for up to 512 tokens"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "an MLX checkpoint"),
    ],
)
def test_it_says_what_it_has_assumed(change, expected, capsys):
    T.Qwen3Config(**QWEN3_8B | change).save_pretrained("qwen")
    assert cli.main(["plan", "qwen"]) == 0
    assert expected in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["."], "has no config.json"),
        (["broken"], "cannot be read"),
        (["unknown"], "cannot be read"),
        (["custom"], "remote code"),
        (["images"], "text models"),
        (["clip"], "text models"),
        (["~nobody-of-this-name/" + "x" * 300], "No model named"),
        (["qwen", "--memory", "16"], "such as 16GB"),
        (["qwen", "--memory", "9" * 400], "such as 16GB"),
    ],
)
def test_bad_input_gets_one_line(plan, words, expected):
    custom = {"model_type": "novel", "auto_map": {"AutoConfig": "configuration.Novel"}}
    for name, text in {"broken": "{", "unknown": '{"model_type": "novel"}', "custom": json.dumps(custom)}.items():
        Path(name).mkdir()
        Path(name, "config.json").write_text(text)
    T.ViTConfig().save_pretrained("images")
    T.CLIPConfig().save_pretrained("clip")
    (line,) = plan(*words, status=2).splitlines()
    assert expected in line


@pytest.mark.parametrize(("option", "value"), [("--batch", "0"), ("--length", "long")])
def test_a_bad_count_is_named(option, value, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["plan", "qwen", option, value])
    assert f"argument {option}: {value} is not accepted: use a whole number" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "size", "expected"),
    [
        ("model.gguf", 2**33, "8.0 MiB"),
        ("a.safetensors", 100, "of weights"),
        ("config.json", 2**33, "8.0 GiB"),
    ],
)
def test_weights_and_huge_files_are_refused_unread(plan, file, size, expected):
    with open(file, "wb") as sparse:
        sparse.truncate(size)
    (line,) = plan("." if file == "config.json" else file, status=2).splitlines()
    assert expected in line


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (dict(model_type="qwen3", num_hidden_layers=10**9), "up to 1,000"),
        (dict(model_type="gemma3", text_config=dict(num_hidden_layers=10**9)), "up to 1,000"),
        (dict(model_type="gpt_neo", attention_types=[[["global"], 10**10]]), "up to 1,000"),
        (dict(model_type="bert", num_labels=10**10), "up to 100,000"),
        (dict(model_type="switch_transformers", num_experts=50_000), "modules, the most"),
    ],
)
def test_an_absurd_config_is_refused_with_the_limit(plan, config, expected, monkeypatch):
    if "modules" in expected:
        monkeypatch.setattr("mpsfix.cli.planning.configs._MOST_MODULES", 1000)
    Path("config.json").write_text(json.dumps(config))
    (line,) = plan(".", status=2).splitlines()
    assert expected in line


def test_from_a_hub_it_asks_only_for_the_config(tmp_path):
    config, asked = T.Qwen3Config(**QWEN3_8B).to_json_string().encode(), []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            refusal = "GatedRepo" if "/gated" in self.path else None if "/open" in self.path else "RepoNotFound"
            self.send_response(401 if refusal else 200)
            headers = {"X-Error-Code": refusal} if refusal else {"X-Repo-Commit": "a" * 40, "ETag": '"1"'}
            for name, value in {**headers, "Content-Length": 0 if refusal else len(config)}.items():
                self.send_header(name, value)
            self.end_headers()
            return refusal

        def do_GET(self):
            if not self.do_HEAD():
                self.wfile.write(config)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = dict(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", HF_HUB_OFFLINE="0", NO_PROXY="127.0.0.1")
        hub |= dict(HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path / "hub"), HF_HUB_DISABLE_TELEMETRY="1")
        results = [command("plan", f"lab/{name}", check=False, **hub) for name in ("open", "gated", "absent")]
        server.shutdown()
    assert "8,190,735,360 parameters" in results[0].stdout
    assert {path.rpartition("/")[2] for path in asked if "/open/resolve/" in path} == {"config.json"}
    for result, expected in zip(results[1:], ("lab/gated is gated", "No model named lab/absent"), strict=True):
        assert result.returncode == 2 and expected in result.stderr and result.stderr.count("\n") == 1
