"""`make golden`: records today's generated code, to be reviewed with `git diff`."""

from tests.golden.cases import CASES, OUTPUTS, render

if __name__ == "__main__":
    texts = {case.path: render(case) for case in CASES}
    for stale in set(OUTPUTS.glob("*.txt")) - set(texts):
        stale.unlink()
    OUTPUTS.mkdir(exist_ok=True)
    for path, text in texts.items():
        path.write_text(text)
