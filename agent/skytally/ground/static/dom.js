// DOM construction and text formatting. Names from drones and users are untrusted, so they only become text nodes.

export const $ = (id) => document.getElementById(id);

function populateNode(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

export const h = (tag, attributes = {}, ...children) => populateNode(document.createElement(tag), attributes, children);

export const createSvg = (tag, attributes = {}, ...children) =>
  populateNode(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Patch only the nodes that differ, so that a click, a text selection or an open menu survives an update.
export function renderChildren(parent, ...children) {
  const fragment = populateNode(document.createDocumentFragment(), {}, children);
  patchChildren(parent, [...fragment.childNodes]);
}

function patchChildren(parent, newNodes) {
  newNodes.forEach((node, index) => {
    const existingNode = parent.childNodes[index];
    if (!existingNode) parent.append(node);
    else if (existingNode.isEqualNode(node)) return;
    else if (existingNode.cloneNode().isEqualNode(node.cloneNode())) patchChildren(existingNode, [...node.childNodes]);
    else existingNode.replaceWith(node);
  });
  while (parent.childNodes.length > newNodes.length) parent.lastChild.remove();
}

// Make `nodes` the children of `parent`. Existing nodes keep their identity, so their images are not reloaded.
export function reorderChildren(parent, nodes) {
  const retainedNodes = new Set(nodes);
  [...parent.children].filter((child) => !retainedNodes.has(child)).forEach((child) => child.remove());
  nodes.reduceRight((nextNode, node) => {
    if (node.parentNode !== parent || node.nextSibling !== nextNode) parent.insertBefore(node, nextNode);
    return node;
  }, null);
}

export const getThemeColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

export const formatCount = (count, singular, plural = `${singular}s`) => `${count} ${count === 1 ? singular : plural}`;

export const formatPercent = (fraction) =>
  `${fraction > 0.99 ? Math.floor(fraction * 100) : Math.round(fraction * 100)}%`;

// A rate can exceed 1 or be far below 0.01. Only 0 is shown as 0.
export const formatRate = (rate) =>
  rate.toLocaleString("en", rate < 1 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: 1 });

const TIME_FORMAT = new Intl.DateTimeFormat([], { timeStyle: "medium", hourCycle: "h23" });
const DATE_TIME_FORMAT = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" });
const MAX_UNDATED_AGE_S = 12 * 3600;

// An old time includes its date: finds in a log uploaded from another search must not look current.
export function formatTime(utc_s) {
  if (!(Math.abs(utc_s) < 8e12)) return "time unknown";
  return (Math.abs(Date.now() / 1000 - utc_s) < MAX_UNDATED_AGE_S ? TIME_FORMAT : DATE_TIME_FORMAT).format(
    utc_s * 1000,
  );
}

export function formatDuration(age_s) {
  if (age_s < 120) return `${Math.round(age_s)} s`;
  return age_s < 7200 ? `${Math.round(age_s / 60)} min` : `${Math.round(age_s / 3600)} h`;
}
