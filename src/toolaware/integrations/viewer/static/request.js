// The cards of a tool's requests: to sign in, to open a page, or to fill in a form. Their words are the tool's, so stay text.
import { h, spelt, trying } from "./dom.js";

const ASKS = { sign_in: "asks you to sign in", link: "asks you to open a page", form: "has a question" };

/** `answer(fields)` sends the answer to one request. Without it, the cards have no controls. */
export const requests = (pending, answer) => ({
  elements: [...new Map(pending.map(({ request }) => [request.id, request])).values()].map((request) => card(request, answer)),
});

function card({ id, kind, source, message, url, form, fields = [] }, answer) {
  const problem = h("div"), inputs = answer ? fields.map((each) => input(each, form.properties[each.name])) : [];
  const send = (values) => trying(problem, [element], () => answer({ approve: [], answers: { [id]: values() } }));
  const submit = (event) => {
    event.preventDefault();
    send(() => Object.fromEntries(inputs.map((each) => [each.name, each.read()]).filter(([, value]) => value !== undefined)));
  };
  // A sign-in comes back to this page, and only this tab has its token.
  const where = kind === "sign_in" ? {} : { target: "_blank" };
  const element = h("fieldset.ask", { "aria-label": `Request of ${source}`, tabindex: -1 },
    h("p", h("code", spelt(source)), ` ${ASKS[kind]}.`),
    message && h("div.block", h("span.caption", "In its own words"), h("pre", spelt(message))),
    kind === "form" && h("p.muted", "Never give it a password or a key here."),
    answer && kind === "link" && h("code", url),
    answer && h("form.cards", { onsubmit: submit }, inputs.map((each) => each.element), h("div.choices",
      url && h("a.button.primary", { href: url, rel: "noopener noreferrer", ...where },
        `${kind === "link" ? "Open" : "Sign in at"} ${url.split(/[/?#]/)[2]}`),
      h(url ? "button" : "button.primary", { sign_in: "Check again", link: "Done", form: "Submit" }[kind]),
      h("button", { type: "button", onclick: () => send(() => null) }, "Decline"))),
    problem);
  return element;
}

/** The control for one field. `read()` is undefined where nothing was entered; the server judges the rest. */
function input({ name, title, description, type, required, choices }, schema) {
  const options = Object.entries(type === "boolean" ? { Yes: true, No: false } : choices), preset = schema?.default;
  const isNumber = type === "integer" || type === "number", multiple = type === "array";
  let control, read;
  if (options.length) {
    control = Object.assign(h("select"), { multiple });
    if (!multiple) control.append(new Option(""));
    control.append(...options.map(([text, value], at) => new Option(spelt(text), at, false, [preset].flat().includes(value))));
    read = () => {
      const values = [...control.selectedOptions].filter((option) => option.value).map((option) => options[option.value][1]);
      return multiple && (values.length || required) ? values : values[0];
    };
  } else {
    control = h("input", { type: isNumber ? "number" : schema?.format === "date" ? "date" : "text", step: type === "integer" ? 1 : "any", autocomplete: "off" });
    control.value = preset ?? "";
    // An integer keeps its digits, also above 2^53.
    const number = (text) => (/^-?[1-9]\d*$/.test(text) && JSON.rawJSON ? JSON.rawJSON(text) : Number(text));
    read = () => (control.value === "" ? undefined : isNumber ? number(control.value) : control.value);
  }
  control.required = required && !multiple;
  const about = description && h("span", spelt(description));
  return { name, read, element: h("label", h("span", spelt(title), !required && " (optional)"), control, about) };
}
