import { ILayoutRestorer, type JupyterFrontEnd, type JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette, type MainAreaWidget } from '@jupyterlab/apputils';
import { INotebookTracker } from '@jupyterlab/notebook';
import type { Terminal } from '@jupyterlab/services';
import { LabIcon } from '@jupyterlab/ui-components';
import type { Widget } from '@lumino/widgets';

import type { Mesh } from '../protocol';
import { MonarchPanel } from './panel';

const NEW_TERMINAL = 'terminal:create-new';
const SHOW_PANEL = 'monarch:show-panel';

const icon = new LabIcon({
  name: 'monarch:butterfly',
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <g class="jp-icon3" fill="#616161">
      <path d="M11 11C9.6 6.6 6.2 3.5 3 3.5 1.9 3.5 1.4 4.3 1.5 5.5c.3 3.6 1.7 6.7 5.2 6.7H11z"/>
      <path d="M13 11c1.4-4.4 4.8-7.5 8-7.5 1.1 0 1.6.8 1.5 2-.3 3.6-1.7 6.7-5.2 6.7H13z"/>
      <path d="M11 13.6H7.4c-2.2 0-3.6 1.4-3.6 3.2 0 2 1.4 3.7 3.2 3.7 2.4 0 4-3.2 4-5.7z"/>
      <path d="M13 13.6h3.6c2.2 0 3.6 1.4 3.6 3.2 0 2-1.4 3.7-3.2 3.7-2.4 0-4-3.2-4-5.7z"/>
    </g>
  </svg>`,
});

async function debugInTerminal({ commands }: JupyterFrontEnd, mesh: Mesh): Promise<void> {
  if (!commands.hasCommand(NEW_TERMINAL)) {
    throw new Error(`This server has no terminals. In one of your own, run:\n${mesh.debugCommand}`);
  }
  const tab: MainAreaWidget<Widget & { session: Terminal.ITerminalConnection }> = await commands.execute(NEW_TERMINAL);
  tab.content.session.send({ type: 'stdin', content: [`${mesh.debugCommand}\r`] });
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: 'monarch-notebook:panel',
  description: "Shows the current notebook's meshes, ranks and logs.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ILayoutRestorer, ICommandPalette],
  activate(app, notebooks: INotebookTracker, restorer: ILayoutRestorer | null, palette: ICommandPalette | null) {
    const panel = new MonarchPanel(mesh => debugInTerminal(app, mesh));
    panel.id = 'monarch-panel';
    panel.title.icon = icon;
    panel.title.caption = 'Monarch';
    notebooks.currentChanged.connect((_, notebook) => panel.follow(notebook));
    panel.follow(notebooks.currentWidget);
    app.shell.add(panel, 'right', { rank: 50 });
    restorer?.add(panel, panel.id);
    app.commands.addCommand(SHOW_PANEL, {
      label: 'Show Monarch Panel',
      describedBy: { args: { type: 'object', properties: {} } },
      execute: () => app.shell.activateById(panel.id),
    });
    palette?.addItem({ command: SHOW_PANEL, category: 'Monarch' });
  },
};

export default plugin;
