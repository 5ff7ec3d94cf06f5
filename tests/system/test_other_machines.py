import os
import subprocess
import sys

from harness import ROOT

LOADER = """
import tempfile, torch
from uvit.system.resources import worker_context
workers = {"num_workers": 1, "timeout": 60, "multiprocessing_context": worker_context()}
loader = torch.utils.data.DataLoader(torch.arange(6), 3, **workers)
print([batch.tolist() for batch in loader], tempfile.gettempdir())
"""


def output_of(code, **variables):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, check=True).stdout


def test_loader_workers_run_under_a_long_temporary_folder(tmp_path):
    (folder := tmp_path / ("job-" * 30)).mkdir()
    assert output_of(LOADER, TMPDIR=str(folder)).decode().strip() == f"[[0, 1, 2], [3, 4, 5]] {folder}"


def test_a_narrow_encoding_prints_what_it_can():
    code = "from uvit.system.console import print_any_character; print_any_character(); print('2 × кот')"
    assert output_of(code, PYTHONIOENCODING="cp1251").decode("cp1251").strip() == r"2 \xd7 кот"
