"""What the widgets do with careless clicks and awkward text. Their layout is tested in a browser."""

import ipywidgets
import pytest
from bs4 import BeautifulSoup

from helpers.course.tiny import chatml_tokenizer, llama3_tokenizer, plain_tokenizer
from helpers.course.widgets.chat_templates import template_explorer
from helpers.course.widgets.controls import explorer
from helpers.course.widgets.long_chats import LONGEST_PROMPT, ChatEditor
from helpers.course.widgets.page import MOST_TOKENS, paragraph
from helpers.decoding.prefix import reusable_prefix
from tests.support import user

HTML = "<script>alert(1)</script></span><img src=x>"


def shown(view):
    return BeautifulSoup(view.value, "html.parser")


def contents(editor):
    return [message["content"] for message in editor.messages]


def chat(reply=lambda _: " Rome."):
    def render(messages):
        return "\n".join(message["content"] for message in messages)

    return ChatEditor(plain_tokenizer(), [user("Hi")], render, reply, [], reusable_prefix)


def ask(editor, question):
    editor.fields.children[-1].value = question
    editor.send_button.click()


@pytest.mark.parametrize("blank", ["", " \n"])
def test_a_blank_question_is_not_sent(blank):
    editor = chat()
    editor.send_button.click()
    ask(editor, blank)
    assert contents(editor) == ["Hi", "Rome.", blank] and "Type a question" in editor.view.value
    ask(editor, "And Japan?")
    assert contents(editor) == ["Hi", "Rome.", "And Japan?", "Rome.", ""] and "Type a" not in editor.view.value


def test_questions_survive_any_number_of_undos_and_come_back_in_order():
    editor = chat()
    ask(editor, "First")
    ask(editor, "Second")
    editor.fields.children[-1].value = "Third"
    for _ in range(3):  # One more than there are replies.
        editor.undo_button.click()
    assert contents(editor) == ["First"] and [box.value for box in editor.queued.children] == ["Second", "Third"]
    editor.send_button.click()
    editor.send_button.click()
    assert contents(editor) == ["First", "Rome.", "Second", "Rome.", "Third"] and not editor.queued.children
    assert [message["role"] for message in editor.messages] == ["user", "assistant", "user", "assistant", "user"]


def test_a_reply_that_fails_says_so_and_can_be_tried_again():
    answers = []
    editor = chat(lambda _: answers.pop())
    editor.send_button.click()
    assert contents(editor) == ["Hi"] and "IndexError" in editor.view.value and not editor.send_button.disabled
    answers.append(HTML)
    editor.send_button.click()
    assert contents(editor) == ["Hi", HTML, ""] and not shown(editor.view).select("script, img")


def test_a_very_long_chat_is_abridged_and_not_sent():
    editor = chat()
    ask(editor, "a " * 10 * LONGEST_PROMPT)
    assert len(editor.messages) == 1 and "Shorten a message" in editor.view.value
    assert "more tokens" in editor.view.value and len(shown(editor.view).select("span")) < MOST_TOKENS + 10


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("text", ["", HTML, "<|im_start|>user\n" * 3000], ids=["empty", "html", "long"])
def test_the_template_explorer_takes_any_text(text, as_text):
    controls, view = template_explorer({"ChatML": chatml_tokenizer(), "Llama 3": llama3_tokenizer()}).children
    _, system, message, escape = controls.children
    system.value, message.value, escape.value = text, text, as_text
    picture = shown(view)
    assert not picture.select("script, img, [role=alert]") and len(picture.select("span")) < MOST_TOKENS + 10
    assert text[:40].replace(" ", "·").replace("\n", "\\n") in picture.text and "Who" not in picture.text


def test_an_explorer_shows_an_error_in_place_of_a_stale_picture():
    controls, view = explorer(lambda count: paragraph(12 // count), count=ipywidgets.IntSlider(2)).children
    controls.children[0].value = 0
    assert "ZeroDivisionError" in view.value
    controls.children[0].value = 3
    assert shown(view).text == "4"
