// Streams a thread over the WebSocket. An agent's content is set with `textContent`, never parsed as HTML.
const getElement = (id) => document.getElementById(id);
const PERMANENT_CLOSE_CODES = new Set([4400, 4401, 4410]);
const pendingReplies = new Map(); // by ID; resent after each join until the gateway has stored them
let socket, cursor, lastFrame, selectedFrame;
let isJoined = false;
let reconnectCount = 0;

const sendFrame = (frame) => socket.send(JSON.stringify(frame));

function showState(label) {
  getElement("state").textContent = label;
  getElement("state").classList.toggle("live", isJoined);
}

function appendMessage(payload, time, note) {
  const item = getElement("message-template").content.firstElementChild.cloneNode(true);
  const otherFields = { ...payload };
  for (const [name, tag] of [["title", "h2"], ["text", "p"]]) {
    if (typeof otherFields[name] !== "string") continue;
    item.querySelector(tag).textContent = otherFields[name];
    delete otherFields[name];
  }
  if (["text", "markdown"].includes(otherFields.format)) delete otherFields.format;
  if (Object.keys(otherFields).length) item.querySelector("pre").textContent = JSON.stringify(otherFields, null, 2);
  item.querySelector("time").textContent = time.toLocaleTimeString();
  item.querySelector(".note").textContent = note;
  const isScrolledToEnd = innerHeight + scrollY >= document.body.scrollHeight - 80;
  getElement("messages").append(item);
  if (isScrolledToEnd) scrollTo(0, document.body.scrollHeight);
  return item;
}

function selectReplyTarget(frame, label) {
  selectedFrame = frame;
  getElement("reply-label").textContent = frame ? `Reply to “${label.slice(0, 60)}”` : "Reply";
}

function resolveReply(id, note) {
  const reply = pendingReplies.get(id);
  if (reply) reply.item.querySelector(".note").textContent = note;
  pendingReplies.delete(id);
}

const handlersByFrameType = {
  joined(frame) {
    [isJoined, reconnectCount] = [true, 0];
    getElement("participants").textContent = `${frame.agent_id} to ${frame.user}`;
    getElement("thread").textContent = frame.thread_id;
    getElement("reply").hidden = false;
    showState("Live");
    pendingReplies.forEach((reply) => sendFrame(reply.frame));
  },
  message(frame) {
    const item = appendMessage(frame.payload, new Date(frame.time), frame.compensates ? "Undoes an earlier step" : "");
    item.querySelector("button").onclick = () => {
      selectReplyTarget(frame, item.querySelector(":is(h2, p, pre):not(:empty)")?.textContent ?? "");
      getElement("reply-text").focus();
    };
    [lastFrame, cursor] = [frame, frame.cursor];
    sendFrame({ type: "ack", cursor });
  },
  stored: (frame) => resolveReply(frame.id, "You · sent"),
  error(frame) {
    if (frame.error === "unavailable") return socket.close(); // the next join resends the reply
    if (frame.id) return resolveReply(frame.id, `You · not sent: ${frame.detail}`);
    getElement("error").textContent =
      frame.error === "expired" ? "This link has expired. Ask for a new one." : "This link is not valid.";
    getElement("error").hidden = false;
  },
};

function openSocket() {
  const url = new URL("../v1/socket", location.href);
  url.protocol = url.protocol.replace("http", "ws");
  socket = new WebSocket(url);
  socket.onopen = () => sendFrame({ type: "join", token: location.hash.slice(1), after: cursor });
  socket.onmessage = ({ data }) => {
    const frame = JSON.parse(data);
    handlersByFrameType[frame.type]?.(frame);
  };
  socket.onclose = ({ code }) => {
    isJoined = false;
    if (PERMANENT_CLOSE_CODES.has(code)) {
      getElement("reply").hidden = true;
      [...pendingReplies.keys()].forEach((id) => resolveReply(id, "You · not confirmed"));
      return showState("Closed");
    }
    showState("Reconnecting…");
    setTimeout(openSocket, Math.min(250 * 2 ** reconnectCount++, 10000) * (0.5 + Math.random()));
  };
}

getElement("reply").onsubmit = (event) => {
  event.preventDefault();
  const text = getElement("reply-text").value;
  const id = crypto.getRandomValues(new Uint32Array(4)).join("-");
  const frame = { type: "reply", id, text, reply_to: (selectedFrame ?? lastFrame)?.reply_to };
  const item = appendMessage({ text }, new Date(), "You · sending…");
  item.classList.add("own");
  item.querySelector("button").remove();
  pendingReplies.set(id, { frame, item });
  if (isJoined) sendFrame(frame);
  getElement("reply-text").value = "";
  selectReplyTarget(null);
};

addEventListener("hashchange", () => location.reload());
openSocket();
