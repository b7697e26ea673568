"""The models that come with EVRM."""

from pathlib import Path

FOLDER = Path(__file__).parents[1] / "models"


def shipped_models() -> dict[str, Path]:
    return {path.stem: path for path in FOLDER.glob("*.safetensors")}
