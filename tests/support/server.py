"""A real server on loopback, in this process."""

import http.client
import threading
from contextlib import closing, contextmanager

from errnet_trt.workflows.serve import serve


@contextmanager
def run_test_server(model, **options):
    """Run a server for `model` on a thread, and yield its URL."""
    with serve(model, port=0, **options) as server:
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            yield server.url
        finally:
            server.stop()
            thread.join()


def open_connection(url):
    return http.client.HTTPConnection(url.removeprefix("http://"), timeout=30)


def send_request(url, path, body=None, headers=()):
    """Send a POST request, or a GET request if `body` is None. Return the response's status and body."""
    with closing(open_connection(url)) as connection:
        connection.request("GET" if body is None else "POST", path, body, dict(headers))
        response = connection.getresponse()
        return response.status, response.read()
