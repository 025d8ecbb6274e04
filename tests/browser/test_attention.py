"""Attention is one task, which the explorer shows fused or as its links."""

import numpy as np
from playwright.sync_api import expect
from scipy.special import softmax

from tests.browser.steps import download_artifact, link, normal, run_artifact, start_run, wait_for

ATTENTION = """
q, k, v = (te.placeholder((2, 48, 16), name=name) for name in "qkv")
y = topi.nn.batch_matmul(topi.nn.softmax(topi.nn.batch_matmul(q, k)), topi.transpose(v, (0, 2, 1)))
"""


def test_attention_is_tuned_as_one_task_and_explored_in_both_families(page, tmp_path):
    (tmp_path / "attention.py").write_text(ATTENTION)
    start_run(page, tmp_path / "attention.py", trials=2)
    wait_for(page, "Succeeded")
    x = normal(2, 48, 16)
    [y] = run_artifact(download_artifact(page, tmp_path / "artifact"), q=x, k=x[::-1], v=x)
    np.testing.assert_allclose(y, softmax(x @ x[::-1].swapaxes(1, 2), -1) @ x, atol=1e-4)

    page.locator("#tasks td.name a").click()
    link(page, "Code and verification").click()
    for family, knob in (("separate", "2.family"), ("attention", "block_k")):
        page.get_by_label("Family", exact=True).select_option(family)
        expect(page.locator(f'[name="knob.{knob}"]')).to_be_visible()
        expect(page.locator("#verdict")).to_contain_text("checks passed")
    page.get_by_label("Target").select_option("h100")
    expect(page.locator("#report")).to_contain_text("NVIDIA H100")
