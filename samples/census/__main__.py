"""Train on the Adult census table as it is, with its categories and gaps."""

from pathlib import Path

from samples.command import prepare_and_emulate
from samples.sources import fetch

SOURCE = "https://archive.ics.uci.edu/ml/machine-learning-databases/adult/adult.data"
HEADER = (
    b"age,work_class,fnlgwt,education,education_num,marital_status,occupation,relationship,race,sex,"
    b"capital_gain,capital_loss,hours_per_week,native_country,target\n"
)


def prepare(folder: Path, source: str) -> None:
    """Copy the table. The publisher's file has no header, so it gets one."""
    table = fetch(source, folder).read_bytes()
    (folder / "adult.csv").write_bytes(HEADER + table if table[:1].isdigit() else table)


if __name__ == "__main__":
    prepare_and_emulate(Path(__file__).parent, prepare, SOURCE)
