/** The side panel: the meshes of the current notebook, and the buttons that act on them. */

import type { NotebookPanel } from '@jupyterlab/notebook';
import { type Kernel, KernelMessage } from '@jupyterlab/services';
import {
  addIcon,
  deleteIcon,
  type LabIcon,
  listIcon,
  refreshIcon,
  SidePanel,
  stopIcon,
  Toolbar,
  ToolbarButton,
} from '@jupyterlab/ui-components';
import { Poll } from '@lumino/polling';
import { Panel, Widget } from '@lumino/widgets';

import type { Mesh } from '../protocol';
import { element, setText } from '../view/dom';
import { ask, NoAnswer, NotServed, Refusal } from './channel';
import { askHowToStart, askWhatToRestart, confirmStop, showReport } from './dialogs';
import { MeshView } from './meshview';

const REFRESH_MS = 700;

type Connection = Kernel.IKernelConnection;

export class MonarchPanel extends SidePanel {
  private readonly heading = element('h2', 'jp-text-truncated');
  private readonly picker = element('select', 'monarch-picker', { ariaLabel: 'Mesh' });
  private readonly activity = element('div', 'monarch-activity', { role: 'status', hidden: true });
  private readonly message = element('p', '');
  private readonly offer = element('button', 'jp-mod-styled jp-mod-accept', { type: 'button' });
  private readonly placeholder = element('div', 'monarch-placeholder', {}, this.message, this.offer);
  private readonly startButton: ToolbarButton;
  private readonly meshButtons: ToolbarButton[];
  private readonly poll = new Poll({
    auto: false,
    factory: () => this.refresh(),
    frequency: { interval: REFRESH_MS, backoff: false },
    standby: () => (this.isVisible ? 'when-hidden' : true),
  });
  /** These are not asked again until a cell mentions Monarch, since a kernel logs each request that it does not know. */
  private readonly withoutMagics = new WeakSet<Connection>();
  private notebook: NotebookPanel | null = null;
  private meshes: Mesh[] = [];
  private view: MeshView | null = null;
  /** The key of the mesh that the user picked. Otherwise the kernel's current mesh is shown. */
  private picked: string | null = null;

  constructor(private readonly debug: (mesh: Mesh) => Promise<void>) {
    super({ content: new Panel() });
    this.addClass('monarch-root');
    this.addClass('monarch-panel');
    this.header.addWidget(new Widget({ node: this.heading }));
    this.content.node.append(this.activity, this.placeholder);
    this.picker.onchange = () => {
      this.picked = this.picker.value;
      void this.poll.refresh();
    };
    this.toolbar.addItem('mesh', new Widget({ node: element('div', '', {}, this.picker) }));
    this.toolbar.addItem('spacer', Toolbar.createSpacerItem());
    this.startButton = this.addButton(addIcon, 'Start a mesh', () => this.start());
    this.meshButtons = [
      this.addButton(stopIcon, 'Interrupt the ranks', () => this.interrupt(this.view!)),
      this.addButton(listIcon, 'Show the stacks of the ranks', () => this.showStacks(this.view!)),
      this.addButton(refreshIcon, 'Restart the ranks', () => this.restart(this.view!)),
      this.addButton(deleteIcon, 'Stop the mesh', () => this.stop(this.view!)),
    ];
    this.follow(null);
    void this.poll.start();
  }

  follow(notebook: NotebookPanel | null): void {
    this.notebook?.sessionContext.iopubMessage.disconnect(this.onKernelMessage, this);
    notebook?.sessionContext.iopubMessage.connect(this.onKernelMessage, this);
    this.notebook = notebook;
    this.showMessage(notebook ? 'Waiting for the kernel…' : 'Open a notebook to see its meshes.');
    void this.poll.refresh();
  }

  protected onAfterShow(): void {
    void this.poll.refresh();
  }

  protected onAfterHide(): void {
    this.view?.rest();
  }

  private get kernel(): Connection | null {
    return this.notebook?.sessionContext.session?.kernel ?? null;
  }

  private onKernelMessage(_: unknown, message: KernelMessage.IMessage): void {
    const kernel = this.kernel;
    if (kernel && KernelMessage.isExecuteInputMsg(message) && message.content.code.includes('monarch')) {
      // Its reply comes after that of the cell.
      kernel.requestKernelInfo().then(
        () => this.withoutMagics.delete(kernel),
        () => {},
      );
    }
  }

  private async refresh(): Promise<void> {
    const { kernel, notebook } = this;
    setText(this.heading, notebook ? notebook.title.label : 'Monarch');
    if (!notebook || !kernel) {
      return this.showMessage(notebook ? 'This notebook has no kernel.' : 'Open a notebook to see its meshes.');
    }
    try {
      if ((await kernel.spec)?.language !== 'python') {
        return this.showMessage('Meshes need a Python kernel.');
      }
      if (this.withoutMagics.has(kernel)) {
        throw new NotServed();
      }
      const meshes = await ask(kernel, 'meshes', {});
      if (kernel === this.kernel && this.isVisible) {
        await this.showMeshes(kernel, meshes);
      }
    } catch (error) {
      if (error instanceof NotServed) {
        this.withoutMagics.add(kernel);
      }
      if (kernel === this.kernel) {
        this.showProblem(kernel, error as Error);
      }
    }
  }

  private showProblem(kernel: Connection, error: Error): void {
    if (error instanceof NotServed) {
      this.showMessage('This kernel has not loaded Monarch.', 'Load Monarch', () => this.loadMagics(kernel));
    } else {
      this.showMessage(error instanceof NoAnswer ? 'Waiting for the kernel…' : error.message);
    }
  }

  private async showMeshes(kernel: Connection, meshes: Mesh[]): Promise<void> {
    const mesh = meshes.find(each => each.key === this.picked) ?? meshes.find(each => each.isCurrent) ?? meshes[0];
    if (!mesh) {
      this.showMessage('This notebook has no mesh.', 'Start a mesh', () => this.start());
      this.startButton.enabled = true;
      return;
    }
    if (this.view?.kernel !== kernel || this.view.mesh.key !== mesh.key) {
      this.view?.dispose();
      this.view = new MeshView(kernel, mesh, each => void this.attempt('Debug', null, () => this.debug(each)));
      this.content.node.append(this.view.node);
    }
    this.showControls(meshes);
    this.picker.value = mesh.key;
    await this.view.refresh(mesh);
  }

  private showMessage(text: string, offer = '', accept?: () => Promise<void>): void {
    this.view?.dispose();
    this.view = null;
    this.showControls([]);
    setText(this.message, text);
    setText(this.offer, offer);
    this.offer.hidden = !accept;
    this.offer.onclick = accept ?? null;
  }

  private showControls(meshes: Mesh[]): void {
    if (JSON.stringify(meshes) !== JSON.stringify(this.meshes)) {
      const label = (mesh: Mesh) => mesh.name + (mesh.isCurrent && meshes.length > 1 ? ' (current)' : '');
      this.picker.replaceChildren(...meshes.map(mesh => element('option', '', { value: mesh.key }, label(mesh))));
    }
    this.meshes = meshes;
    this.picker.hidden = !meshes.length;
    this.placeholder.hidden = meshes.length > 0;
    [this.startButton, ...this.meshButtons].forEach(button => (button.enabled = meshes.length > 0));
  }

  private addButton(icon: LabIcon, tooltip: string, act: () => Promise<void>): ToolbarButton {
    const button = new ToolbarButton({ icon, tooltip, onClick: () => void act() });
    this.toolbar.addItem(tooltip, button);
    return button;
  }

  private loadMagics(kernel: Connection): Promise<void> {
    return this.attempt('Load Monarch', 'Loading Monarch…', async () => {
      const request = { code: '%load_ext monarch_magics', silent: true, stop_on_error: false };
      const { content } = await kernel.requestExecute(request).done;
      if (content.status === 'error') {
        throw new Refusal(`${content.evalue}\nInstall monarch-notebook in this kernel's environment.`);
      }
      this.withoutMagics.delete(kernel);
    });
  }

  private async start(): Promise<void> {
    const kernel = this.kernel!;
    const choice = await askHowToStart(this.meshes.length > 0);
    if (choice) {
      await this.attempt('Start', 'Starting a mesh…', () => ask(kernel, 'start', choice));
      this.picked = null;
    }
  }

  private interrupt(view: MeshView): Promise<void> {
    return this.attempt('Interrupt', `Interrupting ${view.mesh.name}…`, () => view.endCell('interrupt'));
  }

  private showStacks({ kernel, mesh }: MeshView): Promise<void> {
    return this.attempt('Stacks', null, async () =>
      showReport(`Stacks of ${mesh.name}`, await ask(kernel, 'stacks', { mesh: mesh.key })),
    );
  }

  private async restart(view: MeshView): Promise<void> {
    const { name } = view.mesh;
    const choice = await askWhatToRestart(name, view.ranksIn('dead', 'stuck'), view.size);
    if (choice) {
      await this.attempt('Restart', `Restarting ${name}…`, () => view.endCell('restart', choice));
    }
  }

  private async stop(view: MeshView): Promise<void> {
    if (await confirmStop(view.mesh.name)) {
      await this.attempt('Stop', `Stopping ${view.mesh.name}…`, () => view.endCell('stop'));
    }
  }

  private async attempt(name: string, activity: string | null, act: () => Promise<unknown>): Promise<void> {
    setText(this.activity, activity ?? '');
    this.activity.hidden = !activity;
    try {
      await act();
    } catch (error) {
      void showReport(`${name} failed`, (error as Error).message);
    }
    this.activity.hidden = true;
    await this.poll.refresh();
  }
}
