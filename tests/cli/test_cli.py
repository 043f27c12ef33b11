"""Command lines that were written for vLLM."""

import shlex
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from shoal import LLM, SamplingParams, ShoalError
from shoal.cli import app
from shoal.config import ServeConfig

ROOT = Path(__file__).parents[2]


def run(line):
    return CliRunner().invoke(app, shlex.split(line))


@pytest.fixture
def serve(monkeypatch):
    """Gives the config that a server would start with."""
    started = []
    monkeypatch.setattr("shoal.cluster.server.run_server", lambda c, on_ready: started.extend(c))
    monkeypatch.delenv("SHOAL_API_KEY", raising=False)

    def serve(flags):
        result = run(f"serve {flags}")
        assert result.exit_code == 0, (result.output, result.exception)
        return started.pop()

    return serve


def config(**options):
    return ServeConfig.parse({"model": "m"} | options)


def test_the_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert run("--version").output == f"shoal {version}\n"


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--model m", {}),
        ("--port 9 --model=m", {"port": 9}),
        ("m -tp 2", {"tp": 2}),
        ("-tp=2 m", {"tp": 2}),
        ("m --tensor_parallel_size 2 --trust_remote_code", {"tp": 2, "trust_remote_code": True}),
        ("m --seed 7", {"seed": 7}),
        ("m --revision v2 --download-dir /d", {"revision": "v2", "download_dir": "/d"}),
        ("m --enable-prefix-caching", {"enable_prefix_caching": True}),
        ("m --no-enable-prefix-caching", {"enable_prefix_caching": False}),
        ("m --disable-prefix-caching", {"enable_prefix_caching": False}),
        ("m --max-model-len 4k", {"max_model_len": 4000}),
        ("m --max-model-len 4K", {"max_model_len": 4096}),
        ("m --max-num-batched-tokens 25.6k", {"max_num_batched_tokens": 25_600}),
        ("m --max-model-len -1", {}),
        ("m --max-model-len auto", {}),
        ("m -dp 3 --api-server-count 2", {"replicas": 3, "gateways": 2}),
        ("m -q fp8", {"quantization": "fp8"}),
        ("""m -sc '{"method": "ngram", "num_speculative_tokens": 4}'""", {"speculate": "ngram"}),
        ("m --speculative-config.model d -sc.num_speculative_tokens=4", {"speculate": "d"}),
        ("m --spec-method draft_model --spec-model d", {"speculate": "d"}),
        ("""m -sc '{"method": "qwen3_next_mtp"}'""", {"speculate": "mtp"}),
        ("m --kv-cache-dtype fp8_e4m3", {"kv_cache_dtype": "fp8"}),
        ("m --kv-cache-dtype float16", {"kv_cache_dtype": "float16"}),
        ("m --enable-lora --max-lora-rank 32", {"max_loras": 8, "max_lora_rank": 32}),
        ("m --max-loras 2 --enable-lora", {"max_loras": 2}),
        ("--lora-modules a=b c=d m", {"lora_modules": {"a": "b", "c": "d"}}),
        ("m --lora-modules a=b --lora-modules=c=d", {"lora_modules": {"a": "b", "c": "d"}}),
        ("""m --lora-modules '{"name": "a", "path": "b"}'""", {"lora_modules": {"a": "b"}}),
        ("m --limit-mm-per-prompt.image 2", {"max_images": 2}),
        ("""m --limit-mm-per-prompt '{"image": {"count": 3}, "video": 0}'""", {"max_images": 3}),
        ("m --limit-mm-per-prompt image=4,video=0", {"max_images": 4}),
        ("m --language-model-only", {"max_images": 0}),
        (
            "m --allowed-media-domains a.org b.org --port 9",
            {"allowed_media_domains": "a.org,b.org", "port": 9},
        ),
        ("--allowed-media-domains a.org,b.org m", {"allowed_media_domains": "a.org,b.org"}),
        (
            "m --allowed-media-domains a.org,b.org --allowed-media-domains c.org",
            {"allowed_media_domains": ("a.org", "b.org", "c.org")},
        ),
        ("""m --mm-processor-kwargs '{"a": 4}'""", {"mm_processor_kwargs": {"a": 4}}),
        (
            "--mm-processor-kwargs.a.b 4 --mm_processor_kwargs.a.c=x "
            "--mm-processor-kwargs.d true m",
            {"mm_processor_kwargs": {"a": {"b": 4, "c": "x"}, "d": True}},
        ),
        # These ran before vLLM's flags did.
        ("--served-model-name a m", {"served_model_name": "a"}),
        ("--api-key --model -- m", {"api_key": "--model"}),
        ("m --api-key=a_b=c.d --block-size 8", {"api_key": "a_b=c.d", "page_size": 8}),
    ],
)
def test_flags_that_are_honoured(serve, caplog, flags, options):
    assert (serve(flags), caplog.text) == (config(**options), "")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--uvicorn-log-level warning", None),
        ("--enable-auto-tool-choice", None),
        ("--disable-log-requests", None),
        ("--no-enable-chunked-prefill", None),
        ("--no-enable-lora", None),
        ("--swap-space 4", None),
        ("--quantization awq_marlin", None),
        ("--tokenizer m", None),
        ("--mm-processor-cache-gb 0", None),
        ("--nnodes 1", "--nnodes"),
        ("-ep", "--enable-expert-parallel"),
        ("-O3", "--optimization-level"),
    ],
)
def test_flags_that_cannot_matter_get_a_notice(serve, caplog, flags, named):
    assert serve(f"{flags} m") == config()
    [notice] = caplog.messages
    assert notice.startswith(named or flags.split()[0])
    assert "has no effect: " in notice


def test_a_mapping_keeps_its_types_in_a_file(serve, tmp_path):
    mapping = "mm-processor-kwargs: {size: {longest_edge: 512}, do_image_splitting: false}"
    for text in (f"model: m\n{mapping}", f"models:\n- model: m\n  {mapping}"):
        (tmp_path / "c.yaml").write_text(text)
        given = serve(f"--config {tmp_path / 'c.yaml'}").mm_processor_kwargs
        assert given == {"size": {"longest_edge": 512}, "do_image_splitting": False}
    assert "not both" in run("serve m --mm-processor-kwargs {} --mm-processor-kwargs.a 1").output
    for bad, problem in (("a=1", "is not valid JSON"), ([1], "valid dictionary")):
        with pytest.raises(ShoalError, match=f"option mm_processor_kwargs: .*{problem}"):
            config(mm_processor_kwargs=bad)


def test_all_that_is_unsupported_is_named_at_once(tmp_path):
    (tmp_path / "c.yaml").write_text("ssl-keyfile: k\nnovel-key: 1\n")
    result = run(
        "serve m --nnodes 2 --enable-eplb --cpu-offload-gb 4 --hf-token hidden "
        "--tokenizer other --generation-config vllm --max-modle-len 4 --api-key one hidden "
        """-sc '{"method": "eagle", "model": "e"}' --tool-call-parser pythonic -q hqq """
        f"--config {tmp_path / 'c.yaml'} --swap-space 4"
    )
    assert result.exit_code == 2
    message = result.output.splitlines()[-1]
    for words in (
        *("--nnodes 2 (use --address)", "--enable-eplb"),
        *("--cpu-offload-gb 4", "--hf-token (set HF_TOKEN)", "--tokenizer", "--ssl-keyfile"),
        *("--generation-config vllm", "--max-modle-len (did you mean --max-model-len?)"),
        *("--api-key with several values", "--speculative-config", "unknown option 'novel_key'"),
        *("option tool_call_parser", "option quantization"),
    ):
        assert words in message
    assert "hidden" not in result.output
    assert "swap" not in message


def test_a_config_file_for_vllm(serve, tmp_path):
    (path := tmp_path / "c.yaml").write_text(
        "model: m\ntensor-parallel-size: 2\ndata-parallel-size: 2\nmax-model-len: 8K\n"
        "uvicorn-log-level: info\nenable-lora: false\nenable-prefix-caching: false\n"
    )
    expected = config(tp=2, replicas=3, max_model_len=8192, enable_prefix_caching=False)
    assert serve(f"--config {path} --replicas 3") == expected
    path.write_text("model: m\nenable-eplb: true\n")
    assert "not supported: --enable-eplb" in str(run(f"serve --config {path}").exception)


def test_vllms_mappings_lists_and_negations_in_a_config_file(serve, tmp_path):
    (path := tmp_path / "c.yaml").write_text(
        "model: m\nspeculative-config:\n  method: ngram\nserved-model-name:\n  - a\n"
        "limit-mm-per-prompt: {image: 0}\nno-enable-prefix-caching: true\n"
    )
    expected = config(speculate="ngram", served_model_name="a", enable_prefix_caching=False)
    assert serve(f"--config {path}") == expected.model_copy(update={"max_images": 0})
    for modules in ("[01=b]", "{01: b}", "[{name: 01, path: b}]", "01=b"):
        path.write_text(f"model: m\nlora-modules: {modules}\n")
        assert serve(f"--config {path}").lora_modules == {"01": "b"}
    path.write_text("model: m\nhf-overrides: {a: 1}\n")
    assert "--hf-overrides" in str(run(f"serve --config {path}").exception)


def test_every_bad_option_is_named():
    with pytest.raises(ShoalError, match=r"unknown option 'a'.*unknown option 'b'.*option tp"):
        ServeConfig.parse({"model": "m", "tp": 0, "a": 1, "b": 2})


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("serve m --port", "--port"),
        ("serve m --model other", "extra argument"),
        ("generate m x --port 9", "--port"),
    ],
)
def test_a_mistyped_command_line(line, words):
    result = run(line)
    assert (result.exit_code, words in result.output) == (2, True)


def test_the_other_commands_take_them_too(tagged_folder):
    flags = "--max-tokens 3 --temperature 0 --max-model-len 1k --disable-log-stats -tp 1"
    result = run(f"generate --model {tagged_folder} {flags} -- '--a prompt'")
    [expected] = LLM(tagged_folder).generate(
        "--a prompt", SamplingParams(max_tokens=3, temperature=0)
    )
    assert result.stdout == f"{expected.text}\n"
