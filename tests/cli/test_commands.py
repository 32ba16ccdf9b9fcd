"""What the launcher checks and would run. Every call is a dry run: no host is contacted."""

import os
import random
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from optimum_gaudi.cli import monitor, starters
from optimum_gaudi.cli.hostfile import read_hostfile
from optimum_gaudi.cli.monitor import pack, unpack
from optimum_gaudi.cli.spawn import main

from .starters import needs_deepspeed

pytestmark = pytest.mark.host
AWKWARD = ["a b", "", "'\"q\"'", "$HOME", "`x`", "; x", "%n", "+41", "~", "*", "é\n\\", ":", "--master_port", "\udcff"]


@pytest.fixture
def open_mpi(tmp_path, monkeypatch):
    """Puts an mpirun on PATH that only prints a version."""

    def install(banner="mpirun (Open MPI) 4.1.6"):
        (tmp_path / "mpirun").write_text(f"#!/bin/sh\necho '{banner}'\n")
        (tmp_path / "mpirun").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    install()
    return install


@pytest.fixture
def hostfile(tmp_path):
    def write(text="a.invalid slots=8\nb.invalid slots=4\n"):
        (tmp_path / "hosts").write_bytes(text.encode())
        return str(tmp_path / "hosts")

    return write


@pytest.fixture
def dry_run(capsys):
    def run(*options, arguments=()):
        assert main(["--dry_run", *options, __file__, *arguments]) == 0
        return capsys.readouterr().out.splitlines()[-1]

    return run


@pytest.fixture
def refusal(capsys):
    def run(*options):
        with pytest.raises(SystemExit, match="2"):
            main(["--dry_run", *options, __file__])
        return capsys.readouterr().err

    return run


@pytest.fixture
def two_cards(tmp_path, monkeypatch):
    """Gaudi software that sees two cards, and a torch that costs nothing to import."""
    (tmp_path / "habana_frameworks" / "torch").mkdir(parents=True)
    (tmp_path / "habana_frameworks" / "torch" / "hpu.py").write_text("print('banner')\ndef device_count(): return 2")
    (tmp_path / "torch.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


def test_hostfile_with_bom_crlf_comments_and_blank_lines(hostfile):
    path = hostfile("\ufeffnode-2 slots=8 # first\r\n\r\n# spare\r\n\t10.0.0.1\tslots=4")
    assert list(read_hostfile(path).items()) == [("node-2", 8), ("10.0.0.1", 4)]


@pytest.mark.parametrize(
    "line",
    ["b", "b slots=0", "b slots=x", "b slots=2 max_slots=4", "A slots=1"]
    + [f"{host} slots=1" for host in ["-oOption=x", "b;c", "$(b)", "b,c", "b:2", "^b", "b[1-2]", "me@b", "é"]],
)
def test_bad_hostfile_line_is_named(hostfile, refusal, line):
    assert f"line 3: {line!r}" in refusal("--use_mpi", "--hostfile", hostfile(f"a slots=1\n\n{line}\n"))


@pytest.mark.parametrize(
    ("text", "message"), [("# empty\n", "names no host"), ("a slots=1\nlocalhost slots=1", "cannot reach 'localhost'")]
)
def test_unusable_hostfile(hostfile, refusal, text, message):
    assert message in refusal("--use_mpi", "--hostfile", hostfile(text))


@pytest.mark.parametrize("starter", ["--use_mpi", pytest.param("--use_deepspeed", marks=needs_deepspeed)])
def test_variables_and_arguments_survive_the_shell_on_other_hosts(starter, open_mpi, hostfile, dry_run, monkeypatch):
    variables = {"PT_HPU_MAX_COMPOUND_OP_SIZE": "10", "HCCL_SOCKET_IFNAME": "a b", "HABANA_LOGS": "$x;\n'"}
    variables |= {"FI_PROVIDER": "verbs", "RDMAV_FORK_SAFE": "1", "LD_PRELOAD": ""}
    for name, value in (variables | {"HF_TOKEN": "private"}).items():
        monkeypatch.setenv(name, value)
    command = shlex.split(dry_run(starter, "--hostfile", hostfile(), arguments=AWKWARD))
    # pdsh joins the words unquoted.
    words = " ".join(command[command.index(monitor.__file__) + 1 :])
    assert "%" not in words
    order = unpack(subprocess.check_output(["/bin/sh", "-c", f"printf '%s\\n' {words}"], text=True).splitlines())
    forwarded = dict(setting.split("=", 1) for setting in order["env"])
    assert order["arg"] == [__file__, *AWKWARD]
    rendezvous = {"MASTER_ADDR": "a.invalid", "MASTER_PORT": "29500"}
    assert forwarded.items() >= (variables | rendezvous | {"PT_HPU_LAZY_MODE": "0"}).items()
    assert "HF_TOKEN" not in forwarded


def test_any_text_is_packed_into_one_plain_word():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(chr(rng.randrange(1, 300)) for _ in range(rng.randrange(20)))
        word = pack("arg", text)
        assert shlex.quote(word) == word
        assert unpack([word]) == {"arg": [text]}


@pytest.mark.slow
@needs_deepspeed
def test_deepspeed_understands_its_command(hostfile, dry_run):
    from deepspeed.launcher.runner import parse_args

    command = shlex.split(dry_run("--use_deepspeed", "--hostfile", hostfile(), "--master_port", "1234"))
    args = parse_args(command[command.index("deepspeed.launcher.runner") + 1 :])
    assert (args.master_addr, args.master_port, args.no_local_rank) == ("a.invalid", 1234, True)
    assert [args.user_script, args.user_args[0]] == [sys.executable, monitor.__file__]


def test_hostfile_overrides_world_size_and_says_so(open_mpi, hostfile, capsys):
    main(["--dry_run", "--use_mpi", "--world_size", "2", "--hostfile", hostfile(), __file__])
    output = capsys.readouterr()
    assert "mpirun -n 12 --host a.invalid:8,b.invalid:4 " in output.out
    assert "--world_size 2 has no effect" in output.err


@pytest.mark.parametrize(
    ("version", "cores", "flags"),
    [
        ("4.1.6", 6, "--bind-to core --map-by socket:PE=6 --rank-by core"),
        ("5.0.8", 6, "--bind-to core --map-by package:PE=6 --rank-by slot"),
        ("5.0.8", 0, "--bind-to none"),
    ],
)
def test_binding_fits_the_open_mpi_version(open_mpi, dry_run, monkeypatch, version, cores, flags):
    open_mpi(f"mpirun (Open MPI) {version}")
    monkeypatch.setattr(starters, "_cores_per_rank", lambda ranks: cores)
    assert flags in dry_run("--use_mpi", "--world_size", "8")


def test_other_hosts_are_told_where_open_mpi_is(open_mpi, hostfile, dry_run, tmp_path):
    (folder := tmp_path / "openmpi" / "bin").mkdir(parents=True)
    (tmp_path / "mpirun").symlink_to((tmp_path / "mpirun").rename(folder / "mpirun"))
    assert f" --prefix {folder.parent.resolve()} " in dry_run("--use_mpi", "--hostfile", hostfile())
    assert "--prefix" not in dry_run("--use_mpi")


@pytest.mark.parametrize("user", [0, 1000])
def test_only_root_is_allowed_to_run_as_root(open_mpi, dry_run, monkeypatch, user):
    monkeypatch.setattr(os, "geteuid", lambda: user)
    assert ("--allow-run-as-root" in dry_run("--use_mpi")) == (user == 0)


def test_missing_or_foreign_mpirun(open_mpi, refusal, tmp_path):
    open_mpi("HYDRA build details")
    assert "needs Open MPI 4 or later" in refusal("--use_mpi")
    (tmp_path / "mpirun").unlink()
    assert "not on PATH" in refusal("--use_mpi")


def test_more_ranks_than_cards(two_cards, dry_run, refusal):
    assert "3 ranks, but this machine has 2 card(s)" in refusal("--world_size", "3")
    assert "--nproc_per_node=2" in dry_run("--world_size", "2")
    for on_cpu in (["--use_cpu"], ["--use_cpu", "True", "--bf16"], ["--use_habana=False"]):
        assert "--nproc_per_node=3" in dry_run("--world_size", "3", arguments=on_cpu)


@pytest.mark.parametrize(("modules", "message"), [("5", "names 1 card(s)"), ("all", "not a list"), ("1,1", "distinct")])
def test_visible_modules_limit_the_ranks(two_cards, refusal, monkeypatch, modules, message):
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", modules)
    assert message in refusal("--world_size", "2")


def test_no_refusal_without_gaudi_software(dry_run):
    assert "--nproc_per_node=64" in dry_run("--world_size", "64")


def test_launcher_counts_cards_without_importing_torch(two_cards):
    code = "import sys; from optimum_gaudi.cli.spawn import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, "--dry_run", "--world_size", "2", __file__], check=True, timeout=60)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("c++"), reason="the simulator needs Linux and c++")
def test_simulated_cards_are_counted():
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1] / "simulator" / "site"), "HPUSIM_CARDS": "3"}
    command = [sys.executable, "-m", "optimum_gaudi.cli.spawn", "--dry_run", "--world_size", "4", __file__]
    launcher = subprocess.run(command, env=env, capture_output=True, text=True, timeout=180)
    assert "4 ranks, but this machine has 3 card(s)" in launcher.stderr


@pytest.mark.parametrize(
    ("exported", "flags", "expected"),
    [
        (None, [], "0"),
        (None, ["--use_lazy_mode", "--bf16"], "1"),
        (None, ["--use_lazy_mode", "False"], "0"),
        (None, ["--use_lazy_mode=True"], "1"),
        ("1", ["--use_lazy_mode", "False"], "1"),
    ],
)
def test_the_mode_is_exported(dry_run, monkeypatch, exported, flags, expected):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", exported or "")
    assert f" env:PT_HPU_LAZY_MODE={expected} " in dry_run(arguments=flags)


def test_values_quoted_twice_get_one_warning(capsys):
    main(["--dry_run", __file__, "--config", '"3.0.0"', '--prefix="summarize: "', '{"a": "b"}', '"a" or "b"'])
    (warning,) = capsys.readouterr().err.splitlines()
    assert 'the script gets "3.0.0", "summarize: " with the quotes' in warning


@pytest.mark.parametrize(
    ("option", "cure"), [("--world-size", "Did you mean '--world_size'?"), ("--output_dir", "go after its path")]
)
def test_an_unknown_option_gets_a_cure(refusal, option, cure):
    assert cure in refusal(option, "2")
