"use strict";(self.rspackChunkmonarch_notebook=self.rspackChunkmonarch_notebook||[]).push([[1],{20(r,o,a){var n=a(18),e=a.n(n),t=a(19),i=(a.n(t))()(e());i.push([r.id,`/* The side panel and its dialogs. */

.monarch-panel {
  min-width: 320px !important; /* JupyterLab's rule for every side panel names an id. */
}

.monarch-panel .jp-SidePanel-content {
  display: flex;
  flex-direction: column;
  min-height: 0;
}

.monarch-panel .jp-SidePanel-toolbar {
  flex: none;
}

.monarch-picker {
  max-width: 160px;
  height: 24px;
  margin-left: 2px;
  border: 0;
  background: var(--monarch-surface);
  color: inherit;
  font: inherit;
  font-weight: 600;
  text-overflow: ellipsis;
}

.monarch-activity {
  padding: 6px 8px;
  background: color-mix(in srgb, var(--monarch-brand) 16%, transparent);
}

.monarch-placeholder {
  padding: 24px 16px;
  color: var(--monarch-muted);
  text-align: center;
}

.monarch-panel button.jp-mod-styled {
  border-radius: 3px;
  cursor: pointer;
}

.monarch-mesh {
  display: flex;
  flex: 1;
  flex-direction: column;
  min-height: 0;
}

.monarch-mesh h3 {
  margin: 0;
  padding: 8px 8px 0;
  border-top: 1px solid var(--monarch-border);
  font-size: var(--jp-ui-font-size0);
  font-weight: 600;
  letter-spacing: 1px;
  text-transform: uppercase;
}

.monarch-section {
  display: grid;
  gap: 8px;
  padding: 8px;
}

.monarch-description {
  color: var(--monarch-muted);
  font-size: 12px;
}

.monarch-panel .monarch-tiles {
  width: 100%;
  max-height: 35vh;
}

.monarch-mod-cards .monarch-tiles {
  display: grid;
  grid-template-columns: repeat(auto-fill, minmax(140px, 1fr));
  gap: 4px;
}

.monarch-mod-cards .monarch-tile {
  --monarch-tint: 11%;

  display: grid;
  grid-template-columns: auto 1fr;
  align-content: start;
  gap: 1px 6px;
  height: auto;
  padding: 5px 7px 6px;
  font-size: 12px;
  text-align: left;
}

.monarch-state {
  overflow: hidden;
  color: color-mix(in srgb, var(--monarch-state) 70%, var(--monarch-ink));
  text-overflow: ellipsis;
  white-space: nowrap;
}

.monarch-usage {
  grid-column: 1 / -1;
  color: var(--monarch-muted);
  font-size: 11px;
}

.monarch-banner {
  display: flex;
  align-items: center;
  justify-content: space-between;
  gap: 8px;
  font-size: 12px;
}

.monarch-banner span::first-letter {
  text-transform: uppercase;
}

.monarch-banner button.jp-mod-styled {
  flex: none;
  height: 26px;
  font-size: 12px;
  letter-spacing: 0;
  line-height: 26px;
}

.monarch-form label {
  display: grid;
  gap: 4px;
  min-width: 280px;
  margin-bottom: 12px;
}

.monarch-report {
  max-width: 100ch;
  margin: 0;
  font-family: var(--jp-code-font-family);
  font-size: var(--jp-code-font-size);
  line-height: var(--jp-code-line-height);
  white-space: pre-wrap;
  user-select: text;
}
`,""]),a.d(o,{},{A:i})},17(r,o,a){var n=a(18),e=a.n(n),t=a(19),i=(a.n(t))()(e());i.push([r.id,`/* The log view and the grid of ranks. Colours come from JupyterLab's theme, or else from VS Code's. */

.monarch-root {
  --monarch-ink: var(--vscode-editor-foreground, var(--jp-ui-font-color1, #212121));
  --monarch-muted: var(--vscode-descriptionForeground, var(--jp-ui-font-color2, #757575));
  --monarch-paper: var(--vscode-editor-background, var(--jp-layout-color0, #fff));
  --monarch-surface: var(--vscode-editorWidget-background, var(--jp-layout-color1, #fff));
  --monarch-border: var(--vscode-panel-border, var(--jp-border-color2, #e0e0e0));
  --monarch-brand: var(--vscode-focusBorder, var(--jp-brand-color1, #1976d2));
  --monarch-code: var(--vscode-editor-font-family, var(--jp-code-font-family, monospace));
  --monarch-hover: color-mix(in srgb, var(--monarch-ink) 7%, transparent);

  /* Mixed with the text's colour, each is dark on a light theme and light on a dark one. */
  --monarch-ansi-1: color-mix(in srgb, #f44336 80%, var(--monarch-ink));
  --monarch-ansi-2: color-mix(in srgb, #2fa84f 80%, var(--monarch-ink));
  --monarch-ansi-3: color-mix(in srgb, #e08e00 80%, var(--monarch-ink));
  --monarch-ansi-4: color-mix(in srgb, #2b8cf0 80%, var(--monarch-ink));
  --monarch-ansi-5: color-mix(in srgb, #b455e0 80%, var(--monarch-ink));
  --monarch-ansi-6: color-mix(in srgb, #00a5b8 80%, var(--monarch-ink));

  color: var(--monarch-ink);
  font-family: var(--jp-ui-font-family, system-ui, sans-serif);
  font-size: var(--jp-ui-font-size1, 13px);
}

.monarch-root * {
  box-sizing: border-box;
}

.monarch-root [hidden] {
  display: none !important;
}

.monarch-widget {
  display: flex;
  flex-direction: column;
  height: 380px;
  min-height: 180px;
  overflow: hidden;
  resize: vertical;
  border: 1px solid var(--monarch-border);
  border-radius: 4px;
  background: var(--monarch-surface);
}

.monarch-head {
  display: flex;
  align-items: baseline;
  gap: 12px;
  padding: 8px 8px 0;
}

.monarch-head > b {
  white-space: nowrap;
}

.monarch-ended {
  color: var(--monarch-muted);
}

.monarch-ended:empty {
  display: none;
}

/* The grid */

/* The kernel has gone, so the states are stale. */
.jupyter-widgets-disconnected .monarch-grid {
  display: none;
}

.monarch-root [data-state] {
  --monarch-state: #8a8f98;
}

.monarch-root [data-state='running'] {
  --monarch-state: #2fa84f;
}

.monarch-root [data-state='waiting'] {
  --monarch-state: #2b8cf0;
}

.monarch-root [data-state='breakpoint'] {
  --monarch-state: #b455e0;
}

.monarch-root [data-state='stuck'] {
  --monarch-state: #e08e00;
}

.monarch-root [data-state='dead'] {
  --monarch-state: #f44336;
}

.monarch-grid {
  display: flex;
  flex: 1;
  flex-wrap: wrap;
  align-items: baseline;
  gap: 6px 12px;
  min-width: 0;
}

.monarch-tiles {
  display: flex;
  flex-wrap: wrap;
  gap: 3px;
  max-height: 75px;
  overflow-y: auto;
}

.monarch-tile {
  min-width: 25px;
  height: 23px;
  padding: 0 3px;
  border: 1px solid color-mix(in srgb, var(--monarch-state) 55%, transparent);
  border-radius: 3px;
  /* The bar along the bottom is its CPU use. */
  background:
    linear-gradient(var(--monarch-state) 0 0) bottom left / var(--monarch-cpu) 2px no-repeat,
    color-mix(in srgb, var(--monarch-state) var(--monarch-tint, 18%), transparent);
  color: inherit;
  font: inherit;
  font-size: 11px;
  font-variant-numeric: tabular-nums;
  cursor: pointer;
}

.monarch-tile b {
  font-weight: 600;
}

.monarch-tile[data-state='dead'] b {
  text-decoration: line-through;
}

.monarch-tile:hover {
  border-color: var(--monarch-state);
}

.monarch-tile[aria-pressed='true'] {
  border-color: var(--monarch-ink);
  box-shadow: inset 0 0 0 1px var(--monarch-ink);
}

.monarch-legend {
  display: flex;
  flex: 1 1 auto;
  flex-wrap: wrap;
  gap: 2px 10px;
  color: var(--monarch-muted);
  font-size: 11px;
  font-variant-numeric: tabular-nums;
}

.monarch-key::before {
  content: '';
  display: inline-block;
  width: 7px;
  height: 7px;
  margin-right: 4px;
  border-radius: 50%;
  background: var(--monarch-state);
}

.monarch-total {
  margin-left: auto;
}

/* The filters */

.monarch-log {
  container-type: inline-size;
  display: flex;
  flex: 1;
  flex-direction: column;
  min-height: 0;
}

.monarch-filters {
  display: flex;
  flex-wrap: wrap;
  gap: 4px;
  padding: 8px;
  font-size: 12px;
}

.monarch-root .monarch-field {
  display: flex;
  align-items: center;
  min-width: 0;
  height: 24px;
  padding: 0 2px;
  border: 1px solid var(--monarch-border);
  border-radius: 3px;
  outline: none;
  background: var(--monarch-paper);
  color: inherit;
  font: inherit;
}

.monarch-root .monarch-field:focus-within {
  border-color: var(--monarch-brand);
}

.monarch-root .monarch-field:has([aria-invalid]) {
  border-color: var(--monarch-ansi-1);
}

.monarch-field input {
  flex: 1;
  width: 0;
  padding: 0 4px;
  border: 0;
  outline: none !important;
  background: none;
  color: inherit;
  font: inherit;
}

.monarch-field input::placeholder {
  color: var(--monarch-muted);
}

.monarch-search {
  flex: 4 1 140px;
}

.monarch-ranks {
  flex: 1 1 60px;
}

.monarch-toggles {
  display: flex;
  gap: 4px;
  margin-left: auto;
}

.monarch-toggle,
.monarch-chip {
  height: 24px;
  padding: 0 8px;
  border: 1px solid var(--monarch-border);
  border-radius: 3px;
  background: none;
  color: inherit;
  font: inherit;
  cursor: pointer;
}

.monarch-toggle:hover {
  background: var(--monarch-hover);
}

.monarch-toggle[aria-pressed='true'],
.monarch-chip {
  border-color: var(--monarch-brand);
  background: color-mix(in srgb, var(--monarch-brand) 16%, transparent);
}

.monarch-field .monarch-toggle {
  height: 18px;
  padding: 0 3px;
  font-family: var(--monarch-code);
  font-size: 11px;
}

.monarch-field .monarch-toggle[aria-pressed='false'] {
  border-color: transparent;
  color: var(--monarch-muted);
}

.monarch-problem {
  padding: 0 8px 6px;
  color: var(--monarch-ansi-1);
  font-size: 12px;
}

/* The lines */

.monarch-body {
  position: relative;
  flex: 1;
  min-height: 60px;
  border-block: 1px solid var(--monarch-border);
  background: var(--monarch-paper);
}

.monarch-lines {
  position: absolute;
  inset: 0;
  contain: strict;
  overflow: auto;
  overflow-anchor: none;
  outline-offset: -1px;
  font-family: var(--monarch-code);
  font-size: 12px;
  scrollbar-color: color-mix(in srgb, var(--monarch-ink) 30%, transparent) transparent;
  scrollbar-width: thin;
}

.monarch-extent {
  position: relative;
  min-width: 100%;
  overflow-y: clip;
}

.monarch-window {
  position: absolute;
  min-width: 100%;
}

.monarch-row {
  height: var(--monarch-row);
  padding: 0 8px 0 6px;
  border-left: 2px solid transparent;
  line-height: var(--monarch-row);
  white-space: pre;
}

.monarch-row:hover {
  background: var(--monarch-hover);
}

.monarch-row[data-stream='stderr'] {
  border-left-color: color-mix(in srgb, var(--monarch-ansi-1) 45%, transparent);
}

.monarch-row[data-level='warning'] {
  border-left-color: var(--monarch-ansi-3);
  background: color-mix(in srgb, #e08e00 11%, transparent);
}

.monarch-row[data-level='error'] {
  border-left-color: var(--monarch-ansi-1);
  background: color-mix(in srgb, #f44336 11%, transparent);
}

.monarch-row[data-stream='notice'] {
  border-left-color: transparent;
  background: none;
  color: var(--monarch-muted);
  font-style: italic;
}

.monarch-row[data-stream='notice'] .monarch-time {
  visibility: hidden;
}

.monarch-time {
  margin-right: 1ch;
  color: var(--monarch-muted);
  user-select: none;
}

.monarch-label {
  display: inline-block;
  min-width: var(--monarch-label);
  color: var(--monarch-muted);
}

.monarch-label.monarch-mod-single {
  color: color-mix(in srgb, oklch(62% 0.17 var(--monarch-hue)) 80%, var(--monarch-ink));
}

.monarch-origin {
  color: var(--monarch-ansi-6);
}

.monarch-mod-fold {
  cursor: pointer;
}

.monarch-mod-member .monarch-label {
  margin-left: 2ch;
}

.monarch-count {
  margin-left: 1ch;
  padding: 0 6px;
  border: 0;
  border-radius: 8px;
  background: color-mix(in srgb, var(--monarch-brand) 20%, transparent);
  color: inherit;
  font: inherit;
  font-size: 11px;
  line-height: 15px;
  cursor: pointer;
  user-select: none;
}

.monarch-count::before {
  content: '▸ ';
}

.monarch-count[aria-expanded='true']::before {
  content: '▾ ';
}

.monarch-empty {
  position: absolute;
  inset: 0;
  display: grid;
  place-items: center;
  color: var(--monarch-muted);
  pointer-events: none;
}

.monarch-footer {
  display: flex;
  flex-wrap: wrap;
  gap: 0 10px;
  padding: 3px 8px;
  color: var(--monarch-muted);
  font-size: 11px;
  font-variant-numeric: tabular-nums;
}

.monarch-summary::first-letter {
  text-transform: uppercase;
}

.monarch-link {
  padding: 0;
  border: 0;
  background: none;
  color: var(--monarch-ansi-4);
  font: inherit;
  cursor: pointer;
}

.monarch-link:disabled {
  color: inherit;
  cursor: default;
}

@container (width < 480px) {
  .monarch-time {
    display: none;
  }

  .monarch-search {
    flex-basis: 60%;
  }

  .monarch-ranks {
    flex-basis: 25%;
  }

  .monarch-filters select {
    flex: 1 1 60px;
  }
}
`,""]),a.d(o,{},{A:i})},19(r){r.exports=function(r){var o=[];return o.toString=function(){return this.map(function(o){var a="",n=void 0!==o[5];return o[4]&&(a+="@supports (".concat(o[4],") {")),o[2]&&(a+="@media ".concat(o[2]," {")),n&&(a+="@layer".concat(o[5].length>0?" ".concat(o[5]):""," {")),a+=r(o),n&&(a+="}"),o[2]&&(a+="}"),o[4]&&(a+="}"),a}).join("")},o.i=function(r,a,n,e,t){"string"==typeof r&&(r=[[null,r,void 0]]);var i={};if(n)for(var c=0;c<this.length;c++){var s=this[c][0];null!=s&&(i[s]=!0)}for(var l=0;l<r.length;l++){var h=[].concat(r[l]);n&&i[h[0]]||(void 0!==t&&(void 0===h[5]||(h[1]="@layer".concat(h[5].length>0?" ".concat(h[5]):""," {").concat(h[1],"}")),h[5]=t),a&&(h[2]&&(h[1]="@media ".concat(h[2]," {").concat(h[1],"}")),h[2]=a),e&&(h[4]?(h[1]="@supports (".concat(h[4],") {").concat(h[1],"}"),h[4]=e):h[4]="".concat(e)),o.push(h))}},o}},18(r){r.exports=function(r){return r[1]}},11(r){var o=[];function a(r){for(var a=-1,n=0;n<o.length;n++)if(o[n].identifier===r){a=n;break}return a}function n(r,n){for(var e={},t=[],i=0;i<r.length;i++){var c=r[i],s=n.base?c[0]+n.base:c[0],l=e[s]||0,h="".concat(s," ").concat(l);e[s]=l+1;var m=a(h),d={css:c[1],media:c[2],sourceMap:c[3],supports:c[4],layer:c[5]};if(-1!==m)o[m].references++,o[m].updater(d);else{var p=function(r,o){var a=o.domAPI(o);return a.update(r),function(o){o?(o.css!==r.css||o.media!==r.media||o.sourceMap!==r.sourceMap||o.supports!==r.supports||o.layer!==r.layer)&&a.update(r=o):a.remove()}}(d,n);n.byIndex=i,o.splice(i,0,{identifier:h,updater:p,references:1})}t.push(h)}return t}r.exports=function(r,e){var t=n(r=r||[],e=e||{});return function(r){r=r||[];for(var i=0;i<t.length;i++){var c=a(t[i]);o[c].references--}for(var s=n(r,e),l=0;l<t.length;l++){var h=a(t[l]);0===o[h].references&&(o[h].updater(),o.splice(h,1))}t=s}}},13(r){var o={};r.exports=function(r,a){var n=function(r){if(void 0===o[r]){var a=document.querySelector(r);if(window.HTMLIFrameElement&&a instanceof window.HTMLIFrameElement)try{a=a.contentDocument.head}catch(r){a=null}o[r]=a}return o[r]}(r);if(!n)throw Error("Couldn't find a style target. This probably means that the value for the 'insert' parameter is invalid.");n.appendChild(a)}},15(r){r.exports=function(r){var o=document.createElement("style");return r.setAttributes(o,r.attributes),r.insert(o,r.options),o}},14(r,o,a){r.exports=function(r){var o=a.nc;o&&r.setAttribute("nonce",o)}},12(r){r.exports=function(r){if("u"<typeof document)return{update:function(){},remove:function(){}};var o=r.insertStyleElement(r);return{update:function(a){var n,e,t;n="",a.supports&&(n+="@supports (".concat(a.supports,") {")),a.media&&(n+="@media ".concat(a.media," {")),(e=void 0!==a.layer)&&(n+="@layer".concat(a.layer.length>0?" ".concat(a.layer):""," {")),n+=a.css,e&&(n+="}"),a.media&&(n+="}"),a.supports&&(n+="}"),(t=a.sourceMap)&&"u">typeof btoa&&(n+="\n/*# sourceMappingURL=data:application/json;base64,".concat(btoa(unescape(encodeURIComponent(JSON.stringify(t))))," */")),r.styleTagTransform(n,o,r.options)},remove:function(){var r;null===(r=o).parentNode||r.parentNode.removeChild(r)}}}},16(r){r.exports=function(r,o){if(o.styleSheet)o.styleSheet.cssText=r;else{for(;o.firstChild;)o.removeChild(o.firstChild);o.appendChild(document.createTextNode(r))}}},10(r,o,a){var n=a(11),e=a.n(n),t=a(12),i=a.n(t),c=a(13),s=a.n(c),l=a(14),h=a.n(l),m=a(15),d=a.n(m),p=a(16),f=a.n(p),u=a(17),x={};x.styleTagTransform=f(),x.setAttributes=h(),x.insert=s().bind(null,"head"),x.domAPI=i(),x.insertStyleElement=d(),e()(u.A,x),u.A&&u.A.locals&&u.A.locals;var g=a(20),v={};v.styleTagTransform=f(),v.setAttributes=h(),v.insert=s().bind(null,"head"),v.domAPI=i(),v.insertStyleElement=d(),e()(g.A,v),g.A&&g.A.locals&&g.A.locals}}]);