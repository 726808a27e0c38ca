"""Download buttons that save the view as it is after the click.

`st.download_button` saves what the page held when it was last drawn. A visitor who types into a
field and then clicks it gets the previous view, because the click is what submits the field. An
ordinary button redraws the page first, and a short script then saves the file.
"""

import base64
import json
from uuid import uuid4

import streamlit as st

from dashboard.charts.files import file_name, fingerprint
from dashboard.widgets.selections import prefer_controls

_SCRIPT = """<script class="download-script">(async file => {
  if (window.lastDownload === file.id) return;
  window.lastDownload = file.id;
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await (await fetch(file.url)).blob());
  link.download = file.name;
  link.click();
  setTimeout(URL.revokeObjectURL, 60000, link.href);
})(%s)</script>"""


def button(label: str, key: str) -> bool:
    """Draw a download button, and return whether it was just clicked."""
    return st.button(
        label,
        f"download/{key}",
        on_click=prefer_controls,
        type="tertiary",
        icon=":material/download:",
    )


def save_text(stem: str, suffix: str, media_type: str, text: str) -> None:
    """Save text under a name that no other text has."""
    save(f"{file_name(stem)}-{fingerprint(text)}.{suffix}", media_type, text.encode())


def save(name: str, media_type: str, content: bytes) -> None:
    """Make the visitor's browser save a file. Its `name` must come from `file_name`."""
    url = f"data:{media_type};base64,{base64.b64encode(content).decode()}"
    file = json.dumps({"id": uuid4().hex, "name": name, "url": url})
    st.html(_SCRIPT % file, unsafe_allow_javascript=True)
