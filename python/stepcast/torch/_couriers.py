"""Threads that carry an engine's messages over the user's process group."""

import threading

import torch
from stepcast.torch import _native
from stepcast.torch._peers import Message, Peers


class Couriers:
    """gloo can only be waited for, so each batch in flight has a thread. They hold `cargo` for as long as they run."""

    def __init__(self, peers: Peers, cargo: object) -> None:
        self.relay = _native.Relay()
        self._peers = peers
        self._cargo = cargo
        self._first_tag = peers.draw_tags()
        self._lock = threading.Lock()
        self._idle_count = 0
        if peers.size > 1:
            self._hire()

    def _hire(self) -> None:
        self._idle_count += 1
        # A rank that ends on an error must not wait for a batch that its peers will never answer.
        threading.Thread(target=self._serve, name="stepcast courier", daemon=True).start()

    def _serve(self) -> None:
        while batch := self.relay.take():
            channel, messages = batch
            failure = ""
            try:
                with self._lock:
                    self._idle_count -= 1
                    if self._idle_count == 0:
                        self._hire()
                self._peers.exchange(
                    [Message(sends, peer, torch.frombuffer(data, dtype=torch.uint8)) for sends, peer, data in messages],
                    self._first_tag + channel,
                )
            except Exception as error:
                failure = str(error) or repr(error)
            with self._lock:
                self._idle_count += 1
            self.relay.report(channel, failure)
