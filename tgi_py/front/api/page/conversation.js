// The turns of one mode: sends each new one, keeps them across reloads, and clears them.
import { stream } from "./api.js";
import { copyAsCurl } from "./curl.js";
import { byId, quietButton } from "./dom.js";
import { putBack } from "./draft.js";
import { scrollToEnd } from "./follow.js";
import { clearNotice, showProblem, showStatus } from "./notice.js";
import { fields, outputOptions, samplingOptions } from "./settings.js";
import { Speed } from "./speed.js";
import { load, save } from "./storage.js";
import { addChunk, dropUnfinishedCalls, newTurn, requestFor } from "./turn.js";
import { TurnView } from "./turn-view.js";

export class Conversation {
  #mode;
  #numAlternatives;
  #onChange;
  #turns = [];
  #views = [];
  #running = null; // the AbortController of the answer in progress

  /** `mode` is "chat" or "complete". `onChange` is called as an answer starts or ends. */
  constructor(mode, numAlternatives, onChange) {
    this.#mode = mode;
    this.#numAlternatives = numAlternatives;
    this.#onChange = onChange;
    this.#replace(load(mode) ?? []);
    // A reload or a link ends the stream, and what has arrived by then is kept.
    addEventListener("pagehide", () => {
      this.stop();
      this.#save();
    });
  }

  get isRunning() {
    return this.#running !== null;
  }

  /** Starts a turn, unless one is running or a setting is not valid. Returns whether it did. */
  send(sent) {
    if (this.#running) return false;
    const isChat = this.#mode === "chat";
    try {
      const options = { ...samplingOptions(), ...(isChat && outputOptions()) };
      this.#add(newTurn(sent, isChat ? fields.system.value : "", options));
    } catch (error) {
      showProblem(error);
      return false;
    }
    clearNotice();
    scrollToEnd();
    this.#running = new AbortController();
    this.#views.at(-2)?.draw("past");
    this.#views.at(-1).draw("running");
    this.#onChange();
    this.#receive(this.#running.signal);
    return true;
  }

  stop() {
    if (!this.#running) return;
    this.#running.abort();
    if (!this.#end()) showStatus("Stopped before the model answered, so nothing was added.");
  }

  clear() {
    this.stop();
    const cleared = this.#turns;
    if (!cleared.length) return;
    this.#replace([]);
    this.#save();
    const undo = quietButton("Undo", () => {
      this.#replace(cleared);
      this.#save();
      clearNotice();
      byId("draft").focus();
    });
    showStatus("Cleared. ", undo);
  }

  async #receive(signal) {
    const [path, body] = requestFor(this.#mode, this.#turns);
    const count = this.#numAlternatives;
    const logprobs = body.messages ? { logprobs: true, top_logprobs: count } : { logprobs: count };
    const streamed = { ...body, ...logprobs, stream: true, stream_options: { include_usage: true } };
    const [{ reply }, view, speed] = [this.#turns.at(-1), this.#views.at(-1), new Speed()];
    try {
      for await (const chunk of stream(path, streamed, signal)) {
        const numTokens = reply.tokens.length;
        addChunk(reply, chunk);
        if (reply.tokens.length > numTokens) speed.addToken();
        view.drawSoon();
      }
      this.#end();
    } catch (error) {
      if (signal.aborted) return; // `stop` has ended the turn
      this.#end();
      showProblem(error);
    }
  }

  /** Ends the running turn, and returns whether it was kept. One with no answer is taken back. */
  #end() {
    const { sent, reply } = this.#turns.at(-1);
    dropUnfinishedCalls(reply);
    const isKept = Boolean(reply.finish || reply.content || reply.reasoning || reply.calls.length);
    if (!isKept) {
      this.#turns.pop();
      this.#views.pop().element.remove();
      if (!sent.results) putBack(sent);
    }
    this.#running = null;
    this.#views.at(-1)?.draw("last");
    this.#onChange();
    this.#save();
    return isKept;
  }

  #add(turn) {
    const turns = [...this.#turns, turn];
    const view = new TurnView(turn, this.#mode, {
      copyRequest: () => copyAsCurl(...requestFor(this.#mode, turns)),
      sendResults: (results) => this.send({ results }) && byId("draft").focus(),
    });
    this.#turns = turns.slice();
    this.#views.push(view);
    byId(this.#mode).append(view.element);
    return view;
  }

  #replace(turns) {
    [this.#turns, this.#views] = [[], []];
    byId(this.#mode).replaceChildren();
    for (const turn of turns) this.#add(turn).draw(turn === turns.at(-1) ? "last" : "past");
  }

  #save() {
    if (save(this.#mode, this.#turns)) return;
    const lean = this.#turns.map((turn) => ({ ...turn, reply: { ...turn.reply, tokens: [] } }));
    if (save(this.#mode, lean)) return;
    showStatus("This browser cannot store the conversation, so a reload would lose it.");
  }
}
