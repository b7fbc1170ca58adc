import subprocess
import sys

import pytest

import device_runtime


def test_the_public_names():
    promised = """process_train_config ComponentResolver ConfigError Executor Filter Transform EventHandler EventType
        Batch Context Signal DXO DataSource Dataset Device EdgeError InferenceModel Metric PersonalModel PrivacyPolicy
        Encoder ExampleStore ResourceError"""
    assert {getattr(device_runtime, name).__name__ for name in device_runtime.__all__} == set(promised.split())
    with pytest.raises(AttributeError, match="take"):
        _ = device_runtime.take


def test_importing_the_package_loads_no_library():
    code = "import sys, device_runtime; print({'numpy', 'pydantic', 'onnxruntime', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_device_loads_no_library_to_read_a_plain_link_or_to_print_its_summary(tmp_path):
    """Together these would take a device with much data past 120 MB."""
    (link := tmp_path / "join.txt").write_text(f"http://127.0.0.1/join/job#{'a' * 16}.{'0' * 64}\n")
    code = f"""
import sys
from device_runtime import Device, console
Device({str(link)!r}, {str(link)!r}, {str(tmp_path)!r})
loaded = {{"charset_normalizer", "sqlite3", "urllib.request"}} & set(sys.modules)
console.answer({{}}, {{"Loaded": str(loaded)}}, as_json=False)
print("rich" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "Loaded  set()\nFalse\n"
