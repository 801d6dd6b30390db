"""PDF and Word files, written from text, and an endpoint that plays a teacher."""

import io
import json
import re
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

TOWNS = "Alder", "Birch", "Cedar", "Damson", "Elm", "Fir", "Gorse", "Hazel"
HANDBOOK = "\n\n".join(
    f"# {town}\n\nThe depot in {town} has {number + 12} vans. Its manager is called {town[::-1].title()}."
    for number, town in enumerate(TOWNS)
)


def pdf(*pages):
    """A page is a list of (text, size, height). With None for the text, it has a picture."""
    picture = "q 500 0 0 700 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q"
    font = "<< /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"
    kids = " ".join(f"{3 + 2 * number} 0 R" for number in range(len(pages)))
    objects = ["<< /Type /Catalog /Pages 2 0 R >>", f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>"]
    for page in pages:
        drawn = "\n".join(
            f"BT /F 1 Tf {size} 0 0 {size} 50 {y} Tm ({text}) Tj ET" if text else picture for text, size, y in page
        )
        contents = f"/Resources {font} /Contents {len(objects) + 2} 0 R"
        objects.append(f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] {contents} >>")
        objects.append(f"<< /Length {len(drawn)} >>\nstream\n{drawn}\nendstream")
    body = "".join(f"{number} 0 obj\n{text}\nendobj\n" for number, text in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<< /Root 1 0 R >>\n%%EOF\n".encode()


def docx(body):
    space = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
    style = '<w:style w:type="paragraph" w:styleId="berschrift1"><w:name w:val="heading 1"/></w:style>'
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("word/document.xml", f"<w:document {space}><w:body>{body}</w:body></w:document>")
        archive.writestr("word/styles.xml", f"<w:styles {space}>{style}</w:styles>")
    return file.getvalue()


def depot_questions(prompt):
    town, vans, manager = re.search(r"in (\w+) has (\d+) vans. Its manager is called (\w+)", prompt).groups()
    return f"Q: How many vans has the depot in {town}?\nA: {vans}\nQ: Who is the manager in {town}?\nA: {manager}"


@contextmanager
def teacher(reply=depot_questions):
    """`reply` takes the last message, and gives a text, or None for an error. `prompts` are those it was given."""
    remote = SimpleNamespace(prompts=[], reply=reply, finish="stop")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"]
            remote.prompts.append(prompt)
            self.send_response(200 if (text := remote.reply(prompt)) is not None else 401)
            self.end_headers()
            choice = {"message": {"content": text}, "finish_reason": remote.finish}
            answer = {"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 7}}
            self.wfile.write(json.dumps({} if text is None else answer).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        remote.options = {"teacher": f"http://127.0.0.1:{server.server_port}/v1", "teacher_model": "large"}
        try:
            yield remote
        finally:
            server.shutdown()
