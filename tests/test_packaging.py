"""The wheel installs under one name, and runs away from the checkout."""

import json
import os
import subprocess
import sys
import zipfile

from hatchling.builders.wheel import WheelBuilder

from tests.helpers import ROOT


def test_the_wheel_runs_a_shipped_config_by_name(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    assert [path.name for path in (tmp_path / "site").iterdir() if path.suffix != ".dist-info"] == ["hcsoinn"]

    (tmp_path / "utils.py").write_text("raise ImportError('this is the utils of a PILOT checkout')")
    program = (
        "import sys, hcsoinn; from hcsoinn import HCSOINN, STAR; assert 'timm' not in sys.modules;"
        "assert hcsoinn.__file__.endswith('__init__.py');"
        "from hcsoinn.main import main; sys.exit(main(['--config', 'demo', '--dry-run']) or 'timm' in sys.modules)"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads(done.stdout)["dataset"] == "digits"
