"""The usual names of columns, and how a name is compared with them."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from functools import lru_cache


def _names(words: str) -> frozenset[str]:
    return frozenset(words.split())


MESSAGES = _names("messages conversations conversation dialogue dialog chat 对话")
PROMPT = _names("prompt prompts instruction instructions question questions query problem q 问题 提问 问 指令 提示词")
CONTEXT = _names("input inputs context 输入 上下文 背景")
RESPONSE = _names(
    "response responses answer answers completion output outputs reply target solution assistant a "
    "回答 答案 答复 回复 答 输出 助手"
)
SYSTEM = _names("system system_prompt system_message 系统提示 系统提示词")
REASONING = _names(
    "reasoning_content reasoning thinking thought thoughts chain_of_thought cot complex_cot 思考 思考过程"
)
HISTORY = _names("history 历史")
TOOLS = _names("tools functions")
TEXT = _names("text 文本")

# Fallbacks for the prompt and the response, used only if no column has a name from above. Beside `response`, a
# `category` only describes the row.
LOOSE_PROMPT = (
    CONTEXT | TEXT | _names("message content sentence utterance review request user human 内容 句子 评论 用户")
)
LABEL = _names("label labels category intent sentiment class 标签 类别 分类 意图 情感")

# Columns that cannot be the label of a text.
METADATA = _names("id idx index uuid url title source meta metadata date timestamp language lang column_1 编号 序号")

# Columns that describe a row and cannot be its answer, by the last word of their names.
NOTE_WORDS = METADATA | _names("at by time name email author annotator split file link difficulty level priority")
# Columns that may be its answer, however short their cells are.
ANSWER_WORDS = RESPONSE | _names("resolution fix remedy advice action 解决方案 处理结果")

# A multiple-choice question's options: a list, or a column each, such as "A", "option_b" or "choice 3".
OPTION_LIST = _names("choices options endings 选项")
OPTION = re.compile(r"(answer_)?[a-j]|(option|choice|ending|opt?|选项)_?[a-j\d]")

# Feedback.
CHOSEN = _names(
    "chosen chosen_response response_chosen chosen_answer preferred preferred_output preferred_completion "
    "better winner good_answer good_response 更好 好回答"
)
REJECTED = _names(
    "rejected rejected_response response_rejected rejected_answer non_preferred_output non_preferred_completion "
    "worse loser bad_answer bad_response 更差 差回答"
)
RANKED = _names("ranked ranking ranked_answers ranked_responses")
THUMB_COLUMNS = _names("label kto_tag thumb thumbs thumbs_up rating feedback vote liked helpful good 标签 评价 反馈")
THUMBS = dict.fromkeys(_names("true 1 1.0 +1 up thumbs_up thumbsup good yes like 👍 好 赞 是"), True)
THUMBS |= dict.fromkeys(_names("false 0 0.0 -1 -1.0 down thumbs_down thumbsdown bad no dislike 👎 差 踩 否"), False)

# A log of one message a row.
LOG_ID = _names(
    "conversation_id conversation conv_id session_id session thread_id thread chat_id dialogue_id dialog_id ticket_id "
    "会话id 对话id 会话编号 对话编号"
)
LOG_ROLE = _names("role from speaker sender author 角色")
LOG_CONTENT = _names("content message text value utterance body 内容 消息")
LOG_TURN = _names("turn turn_id turn_index position sequence 轮次")
LOG_TIME = _names("timestamp time datetime date_time time_of_day hour ts created created_at sent sent_at 时间 时刻")
LOG_SENT = _names("message msg sent created local utc")  # as in "message_time", and unlike "response_time"
LOG_DATE = _names("date day datum fecha 日期")

KNOWN = MESSAGES | PROMPT | RESPONSE | SYSTEM | LOOSE_PROMPT | LABEL | CHOSEN | REJECTED | LOG_ID | LOG_ROLE


@lru_cache(1024)
def normalize_name(name: str) -> str:
    """Fold "System Prompt ", "systemPrompt" and "system-prompt (optional)" into "system_prompt"."""
    plain = re.sub(r"(?<=\S)\s*\([^()]*\)\s*$", "", unicodedata.normalize("NFKC", name))
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", plain))).casefold() or name.strip()


def thumb(value: object) -> bool | None:
    """Whether a cell says good or bad, if it says either."""
    return THUMBS.get(re.sub(r"(?<=[a-z])[ -]", "_", str(value).strip().casefold()))


def matching_columns(columns: Iterable[str], names: Collection[str]) -> list[str]:
    return [column for column in columns if normalize_name(column) in names]


def format_names(names: Collection[str], most: int = 12) -> str:
    """Join names for a one-line message. Long ones are cut, since in a table with no header they are whole cells."""
    shown = [" ".join(name.split()) for name in list(names)[:most]]
    shown = [name if len(name) <= 40 else f"{name[:37]}..." for name in shown]
    return ", ".join(shown) + (f" and {len(names) - most} more" if len(names) > most else "")
