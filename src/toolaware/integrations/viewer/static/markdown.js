// A reply's Markdown as elements. The parser gives tokens, and none of its HTML is ever used.
import { h } from "./dom.js";
import MarkdownIt from "./vendor/markdown-it.js";

const parser = new MarkdownIt({ html: false, linkify: true });
// An address is compared with the guard's as it was written, and shown so.
parser.normalizeLink = parser.normalizeLinkText = (address) => address;

// The page has the headings down to h2 for itself.
const TAGS = {
  h1: "h3", h2: "h3", h3: "h4", h4: "h5", h5: "h6", h6: "h6",
  ...Object.fromEntries("p blockquote ul ol li table thead tbody tr th td strong em s".split(" ").map((tag) => [tag, tag])),
};

/** Only an address in `links`, which are those that the server's link guard passed, becomes a link. */
export function markdown(text, links = []) {
  const root = document.createDocumentFragment(), passed = new Set(links);
  const link = (address, ...label) => (passed.has(address) && /^(https?:\/\/|mailto:)/i.test(address)
    ? h("a", { href: address, title: address, target: "_blank", rel: "noopener noreferrer" }, label)
    : h("span", label));

  function build(tokens, parent) {
    for (const token of tokens.filter((each) => !each.hidden)) {
      if (token.nesting > 0) {
        parent = parent.appendChild(token.type === "link_open" ? link(token.attrGet("href")) : opened(token));
      } else if (token.nesting < 0) parent = parent.parentNode;
      else if (token.type === "inline") build(token.children, parent);
      else if (token.type === "image") {
        // The page loads nothing from elsewhere, so an image is a link to it.
        const image = parent.closest("a") ? h("span", "Image: ") : link(token.attrGet("src"), "Image: ");
        build(token.content ? token.children : [], parent.appendChild(image));
      } else parent.append(leaf(token));
    }
  }

  build(parser.parse(text, {}), root);
  for (const table of root.querySelectorAll("table")) {
    const frame = h("div.scroll", { tabindex: 0, role: "group", "aria-label": "Table" });
    table.replaceWith(frame);
    frame.append(table);
  }
  return root;
}

function opened(token) {
  const element = h(TAGS[token.tag] ?? "span"), start = token.attrGet("start");
  if (start !== null) element.start = start;
  element.style.textAlign = token.attrGet("style")?.split(":")[1] ?? "";
  return element;
}

function leaf({ type, content }) {
  if (type === "code_inline") return h("code", content);
  if (type === "fence" || type === "code_block") return h("pre", h("code", content.replace(/\n$/, "")));
  if (type === "softbreak" || type === "hardbreak") return h("br");
  return type === "hr" ? h("hr") : content;
}
