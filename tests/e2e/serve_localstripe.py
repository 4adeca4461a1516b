"""Runs localstripe on a loopback port, in memory. Its own command binds every interface and writes a shared file."""

import sys

from aiohttp import web
from localstripe.resources import Store
from localstripe.server import app

Store.dump_to_disk = lambda _store: None
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]))
