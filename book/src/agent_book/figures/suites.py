"""A suite: the kernel's speed at each shape as a multiple of the faster rival's, losses included."""

import math
import re
from collections.abc import Sequence

from agent_harness.bench import Suite
from agent_harness.bench.result import origins, provenance
from agent_harness.bench.speedup import ratio
from agent_harness.bench.suite import Match
from agent_harness.bench.wording import word
from agent_harness.figures import Figure, pick, picker, tabs
from agent_harness.markup import Html, Text, html, table, tag

# The phrases of the zoo's labels. What is not here, such as a model's name, is the same in Chinese.
_PHRASES = {
    r"(.+) on (\d+) GPUs": r"\1（\2 张 GPU）",
    r"(\d+) tokens?": r"\1 个 token",
    r"(\d+) heads": r"\1 个头",
    r"(\d+) images?": r"\1 张图像",
    r"(\d+) beams": r"束宽 \1",
    r"(\d+) (?:requests?|sequences?)": r"\1 条序列",
    r"LoRA of rank (\d+)": r"秩为 \1 的 LoRA",
    "(?:MLP )?down": "MLP 降维投影",
    "(?:MLP )?up": "MLP 升维投影",
    "a batch": "一个批次",
    "a book": "一本书",
    "a document": "一篇文档",
    "a long document": "一篇长文档",
    "a ragged prompt": "长度不整齐的提示词",
    "a short prompt": "一条短提示词",
    "a small step": "较小的一步",
    "a step of prefill": "一步 prefill",
    "a weight's gradient": "权重梯度",
    "attention output": "注意力输出投影",
    "chats": "多个对话",
    "documents": "多篇文档",
    "embedding": "文本嵌入",
    "fine-tuning": "微调",
    "five prompts": "五条提示词",
    "follow-up turns": "后续轮次",
    "four prompts": "四条提示词",
    "full context": "完整上下文",
    "latents": "潜向量投影",
    "long documents": "多篇长文档",
    "many queries": "大量查询",
    "many short prompts": "大量短提示词",
    "one clip": "一段音频",
    "one head of keys": "只有一个键头",
    "one image": "一张图像",
    "one more than an H200 has SMs": "比 H200 的 SM 数多一个",
    "one prompt": "一条提示词",
    "one video": "一段视频",
    "router": "路由器",
    "short chats": "多个短对话",
    "three documents": "三篇文档",
    "the logits' gradient": "logits 的梯度",
    "training": "训练",
    "two books": "两本书",
    "two documents": "两篇文档",
    "two prompts": "两条提示词",
    "vision MLP up": "视觉 MLP 升维投影",
}
_CSS = """
.ah .ah-shape { display: grid; grid-template-columns: minmax(0, 44%) 1fr 3.6em; gap: 0 .8em;
  align-items: center; padding: 0 .5em; border-radius: 6px; font-size: .92em; }
.ah .ah-shape[data-pick]:hover { background: var(--ah-panel); }
.ah .ah-shape.ah-on { background: var(--ah-tint); }
.ah .ah-shape .ah-track { min-height: 1.6em; }
.ah .ah-shape .ah-fill { border-radius: 0; }
@container (max-width: 440px) {
  .ah .ah-shape { grid-template-columns: 1fr 3.6em; padding: .1em .2em; }
  .ah .ah-shape > :first-child { grid-column: 1 / -1; }
}
"""


def suite(*suites: Suite, title: Text | None = None, names: Sequence[Text | str] = ()) -> Figure:
    """Several suites become tabs on one scale, under their `names` or their kernels'. The last is shown."""
    ends = [math.log(match.speedup) for one in suites for match in one.hardest if match.speedup]
    scale = min([*ends, math.log(0.8)]), max([*ends, math.log(1.25)])
    one_task = len({one.task for one in suites}) == 1
    labels = names or [one.kernel if one_task else one.task for one in suites]
    views = [_view(one, *scale) for one in suites]
    return Figure(
        title
        or Text(
            "Speed at each shape, as a multiple of the faster rival's", "各形状下的速度（较快对手的倍数）"
        ),
        tabs(zip(labels, views, strict=True), selected=len(views) - 1) if len(views) > 1 else views,
        origin=origins(one.result for one in suites) or provenance(suites[0].result),
        caption=Text(
            "The scale is logarithmic, and a bar to the left of the line is a loss. Choose a shape to see "
            "each rival.",
            "横轴为对数刻度，虚线左侧的条形表示落后。选择一个形状可查看每个对手。",
        ),
        css=_CSS,
    )


def named(label: str) -> Text:
    """A shape's label, in both languages."""

    def chinese(phrase: str) -> str:
        found = (
            m.expand(words) for english, words in _PHRASES.items() if (m := re.fullmatch(english, phrase))
        )
        return next(found, phrase)

    return Text(label, "，".join(map(chinese, label.split(", "))))


def _view(one: Suite, low: float, high: float) -> Html:
    def at(speedup: float) -> float:
        return 100 * (math.log(speedup) - low) / (high - low)

    def row(label: object, speedup: float | None, **control: object) -> Html:
        marks = [tag("span", class_="ah-rule", style=f"left:{at(1):.2f}%")]
        if speedup:
            left, right = sorted([at(1), at(speedup)])
            marks.insert(
                0, tag("span", class_="ah-fill", style=f"left:{left:.2f}%;width:{right - left:.2f}%")
            )
        value = tag("span", f"{speedup:.2f}×" if speedup else "–", class_="ah-value")
        tone = "ah-bad" if speedup and speedup < 1 else "ah-good"
        track = tag("span", marks, class_="ah-track")
        return tag("div", tag("span", label), track, value, class_=f"ah-shape {tone}", **control)

    shapes: dict[str, list[Match]] = {}
    for match in one.matches:
        shapes.setdefault(match.label, []).append(match)
    hardest = {match.label: match.speedup for match in one.hardest}
    rows = [row(named(label), hardest.get(label), **pick(index)) for index, label in enumerate(shapes)]
    rows.append(row(tag("strong", Text("Geometric mean", "几何平均")), one.against()))
    details = dict(enumerate(map(_detail, shapes.values())))
    worst = list(shapes).index(one.worst.label) if one.worst else 0
    return html(picker(rows, details, selected=worst), tag("p", one.credits, class_="ah-note"))


def _detail(matches: list[Match]) -> Html:
    first, timing = matches[0], next((match.timing for match in matches if match.timing), None)
    sizes = ", ".join(f"{name}={size}" for name, size in first.shape.items())
    rows = [[Text("ours", "我们的 kernel"), f"{timing.ms * 1e3:,.1f}", ""]] if timing else []
    for match in matches:
        if match.timing:
            rows.append([match.rival, f"{match.timing.baseline_ms * 1e3:,.1f}", f"{ratio(match.speedup)}×"])
        else:
            rows.append([match.rival, "", word(match.status)])
    headers = ["", "µs", Text("our speed-up", "我们的加速比")]
    return html(
        tag("p", tag("strong", named(first.label)), " · ", sizes), table(headers, rows, numeric=(1, 2))
    )
