from pathlib import Path

import pytest

from shoal import ShoalError
from shoal.batch.config import BatchConfig
from shoal.config import EngineConfig, ServeConfig
from shoal.config_file import read_config_file

ROOT = Path(__file__).parents[1]


def test_other_spellings():
    options = {"model": "m", "tensor-parallel-size": "1", "block_size": "32", "dtype": "half"}
    config = ServeConfig.parse(options)
    assert (config.tp, config.page_size, config.dtype) == (1, 32, "float16")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_modle_len": 5}, "did you mean 'max_model_len'"),
        ({"port": 70_000}, "option port: .*65535"),
        ({"tp": 0}, "option tp: .*equal to 1"),
        ({"devices": "2,2"}, "option devices: a device is named twice"),
        ({"quantization": "int3"}, "option quantization: .*'int8', 'int4'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ShoalError, match=message):
        ServeConfig.parse({"model": "m"} | options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    path = tmp_path / "shoal.yaml"
    path.write_text("model: café\n\nmax-num-seqs: 3\n", encoding=encoding, newline="\r\n")
    assert read_config_file(path) == {"model": "café", "max_num_seqs": "3"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a: 1\n\tb: 2\n", "line 2"),
        (b"- tp\n", "option: value"),
        (b"tp: 1\ntp: 1", "line 2: tp is set twice"),
        (b"tp: [1]", "single value"),
        (b"a: caf\xe9 x\n", "not UTF-8"),
    ],
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "shoal.yaml").write_bytes(content)
    with pytest.raises(ShoalError, match=message):
        read_config_file(tmp_path / "shoal.yaml")


def test_text_stays_as_typed_and_a_blank_is_unset(tmp_path):
    path = tmp_path / "shoal.yaml"
    path.write_text("model: 3.10\napi_key: 012345\nexact: yes\nport: 08001\nserved_model_name:\n")
    options = read_config_file(path)
    assert "served_model_name" not in options  # so it overrides nothing, such as SHOAL_API_KEY
    config = ServeConfig.parse(options)
    assert (config.model, config.api_key, config.exact, config.port) == (
        "3.10",
        "012345",
        True,
        8001,
    )


@pytest.mark.parametrize(("text", "ends"), [(3, (3, 3)), ("3", (3, 3)), ("2:8", (2, 8))])
def test_replicas_is_a_count_or_a_range(tmp_path, text, ends):
    assert ServeConfig.parse({"model": "m", "replicas": text}).replicas == ends
    (tmp_path / "shoal.yaml").write_text(f"model: m\nreplicas: {text}\nkv_store_memory: 2 GiB")
    config = ServeConfig.parse(read_config_file(tmp_path / "shoal.yaml"))
    assert (config.replicas, config.kv_store_memory) == (ends, 2 << 30)
    assert ServeConfig.parse(config.model_dump()) == config


@pytest.mark.parametrize("text", ["0", "0:2", "3:2", "1:", "1:2:3", "1-4", "2.5", "", 5000, True])
def test_other_replicas_are_refused(text):
    with pytest.raises(ShoalError, match="option replicas: must be N or MIN:MAX"):
        ServeConfig.parse({"model": "m", "replicas": text})


def test_several_models_share_the_keys_around_them(tmp_path):
    (path := tmp_path / "shoal.yaml").write_text(
        "port: 9000\nmax-num-seqs: 3\nallowed_origins: [http://a, http://b]\nmodels:\n"
        "  - a\n  - {model: a, served-model-name: 007, max_num_seqs: 5}\n"
    )
    configs = ServeConfig.parse_all(read_config_file(path))
    assert [(c.public_name, c.port, c.max_num_seqs) for c in configs] == [
        ("a", 9000, 3),
        ("007", 9000, 5),
    ]
    assert configs[1].allowed_origins == ("http://a", "http://b")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": []}, "must be a list"),
        ({"models": "a"}, "must be a list"),
        ({"modles": ["a"]}, "did you mean 'models'"),
        ({"models": ["a"], "model": "b"}, "can't stand beside models"),
        ({"models": ["a", "a"]}, "entry 2 of models: a is taken"),
        (
            {"models": ["a", {"model": "b", "api-key": "k"}]},
            "entry 2 .* api_key: is the same for all",
        ),
        ({"models": [{"tp": 2}]}, "entry 1 of models: option model: "),
        ({"model": "a", "allowed_origins": "example.com"}, "'example.com' is not .* an origin"),
    ],
)
def test_bad_endpoints(options, message):
    with pytest.raises(ShoalError, match=message):
        ServeConfig.parse_all(options)


@pytest.mark.parametrize(
    ("options", "seconds"),
    [({}, 3), ({"stall_timeout": 60}, 60), ({"stall_timeout": 60, "heartbeat_timeout": 3}, 3)],
)
def test_a_stall_timeout_alone_covers_silence_too(options, seconds):
    assert ServeConfig.parse({"model": "any"} | options).heartbeat_timeout == seconds


def test_a_size_needs_its_unit():
    with pytest.raises(ShoalError, match="Give a unit"):
        ServeConfig.parse({"model": "m", "kv_store_memory": "4"})


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_the_shipped_configs_are_valid(path):
    options = read_config_file(path)
    assert BatchConfig.parse(options) if "input" in options else ServeConfig.parse_all(options)


def test_every_option_is_documented():
    page = (ROOT / "docs/options.md").read_text()
    assert [name for name in ServeConfig.model_fields if f"`{name}`" not in page] == []


def test_the_engines_part_has_its_options_and_no_others():
    options = {"model": "m", "tp": 2, "devices": "2,3", "chat_template": "{{ messages }}"}
    config = ServeConfig.parse(options | {"api_key": "sesame", "replicas": 2})
    assert config.engine == EngineConfig.parse(options)


def test_only_the_command_line_and_the_clusters_assembly_know_serve_config():
    sources = (ROOT / "shoal").rglob("*.py")
    users = [path.relative_to(ROOT) for path in sources if "ServeConfig" in path.read_text()]
    assert {path.parts[1] for path in users} == {"cli", "cluster", "config.py"}
