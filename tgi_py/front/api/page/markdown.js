// Renders a model's Markdown. Its HTML stays text, and nothing that it names is fetched.
import { copy } from "./clipboard.js";
import { make, quietButton } from "./dom.js";
import MarkdownIt from "./markdown-it.js";

const markdown = new MarkdownIt({ html: false, breaks: true });
const { rules } = markdown.renderer;
const { escapeHtml } = markdown.utils;

markdown.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);

// Fetching an image would tell its host whatever the model put in the address.
rules.image = (tokens, index) => {
  const { content: caption } = tokens[index];
  const address = escapeHtml(tokens[index].attrGet("src"));
  return `<a href="${address}">${escapeHtml(caption) || address} (image)</a>`;
};

// The page's Content-Security-Policy forbids the `style` in which a column's alignment comes.
rules.th_open = rules.td_open = (tokens, index) => {
  const cell = tokens[index];
  return `<${cell.tag} class="${cell.attrGet("style")?.replace("text-align:", "") ?? "left"}">`;
};

/** Blocks that have not changed stay in place, so a selection survives while text streams in. */
export function drawMarkdown(container, text) {
  const blocks = [...make("template", { innerHTML: markdown.render(text) }).content.children];
  blocks.forEach((block, index) => {
    const [shown, source] = [container.children[index], block.outerHTML];
    if (shown?.source === source) return;
    const element = Object.assign(withControls(block), { source });
    if (shown) shown.replaceWith(element);
    else container.append(element);
  });
  while (container.children.length > blocks.length) container.lastElementChild.remove();
}

function withControls(block) {
  const element = make("div", {}, block);
  for (const link of element.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", rel: "noreferrer" });
  }
  for (const code of element.querySelectorAll("pre > code")) {
    const language = code.className.replace("language-", "");
    const button = quietButton("Copy", () => copy(code.textContent, "Copied the code."));
    code.parentElement.before(make("div", { className: "code-head" }, language, button));
  }
  return element;
}
