"""A real Prometheus that scrapes a real node exporter's textfile collector, both on loopback."""

import json
import socket
import subprocess
import urllib.parse
import urllib.request
from contextlib import ExitStack, contextmanager, suppress

import yaml

from support.waiting import wait_for

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _free_addresses(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]


@contextmanager
def scraping(textfiles, folder):
    """Runs both servers, and yields a function that answers a query with pairs of labels and value."""
    exporter, server = _free_addresses(2)
    config = {
        "global": {"scrape_interval": "200ms"},
        "scrape_configs": [{"job_name": "node", "static_configs": [{"targets": [exporter]}]}],
    }
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    commands = [
        [
            "/usr/bin/prometheus-node-exporter",
            f"--web.listen-address={exporter}",
            "--collector.disable-defaults",
            "--collector.textfile",
            f"--collector.textfile.directory={textfiles}",
        ],
        [
            "/usr/bin/prometheus",
            f"--web.listen-address={server}",
            f"--config.file={folder}/prometheus.yml",
            f"--storage.tsdb.path={folder}/tsdb",
        ],
    ]

    def query(expression):
        url = f"http://{server}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        with _DIRECT.open(url, timeout=30) as answer:
            return [(each["metric"], float(each["value"][1])) for each in json.load(answer)["data"]["result"]]

    def has_scraped():
        assert all(process.poll() is None for process in processes), "a server has ended"
        with suppress(OSError):
            return query("up == 1")

    with ExitStack() as stack:
        processes = []
        for command in commands:
            processes.append(stack.enter_context(subprocess.Popen(command)))
            stack.callback(processes[-1].kill)
        wait_for(has_scraped, "the first scrape")
        yield query
